"""The dashboard and chat page."""

from aiohttp import web

# These hold no data, and so need no key.
PATHS: frozenset[str] = frozenset()


def routes() -> list[web.RouteDef]:
    return []
