"""What the HTTP handlers share."""

import msgspec
from aiohttp import web

JSON = "application/json"
RETRY_SOON = {"Retry-After": "1"}
SOURCE_HEADER = "x-kvmesh-source"
# Set on every request that needs a client's key.
TENANT = web.RequestKey("tenant", bytes)


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type=JSON, status=status)
