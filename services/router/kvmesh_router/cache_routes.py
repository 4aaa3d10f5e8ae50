"""The /admin/cache routes."""

from aiohttp import web

from kvmesh_router.access import Keys
from kvmesh_router.fleet import Fleet


class CacheRoutes:
    def __init__(self, fleet: Fleet, keys: Keys) -> None:
        pass

    def routes(self) -> list[web.RouteDef]:
        return []
