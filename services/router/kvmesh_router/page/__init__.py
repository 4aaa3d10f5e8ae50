"""Serves the dashboard and chat page, whose files are in `static`."""

from pathlib import Path

from aiohttp import web

_FOLDER = Path(__file__).with_name("static")
# Not left to `mimetypes`, which reads the machine's settings: a browser refuses a module of the wrong type.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    "/" if file.suffix == ".html" else f"/page/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in _TYPES
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    # The browser then refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    # Revalidated at each load, so that an upgrade never mixes old modules with new ones.
    "Cache-Control": "no-cache",
}

# These hold no data, and so need no key.
PATHS = frozenset(_FILES)


async def _serve(request: web.Request) -> web.FileResponse:
    file = _FILES[request.path]
    return web.FileResponse(file, headers={**_HEADERS, "Content-Type": f"{_TYPES[file.suffix]}; charset=utf-8"})


def routes() -> list[web.RouteDef]:
    return [web.get(path, _serve) for path in _FILES]
