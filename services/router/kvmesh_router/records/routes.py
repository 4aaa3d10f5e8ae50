"""The HTTP routes that show records."""

from aiohttp import web
from google.protobuf.message import Message

from kvmesh.errors import BadRequest
from kvmesh.v1.records_pb2 import RecordFilter
from kvmesh_router.access import Keys
from kvmesh_router.handlers import json_response
from kvmesh_router.records.book import DEFAULT_LIMIT, Book


def _plain(message: Message) -> dict[str, object]:
    """Unlike protobuf's own JSON, this has null for what is absent, and numbers for 64-bit counts."""
    fields: dict[str, object] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            value = None
        elif field.message_type:
            value = dict(value) if field.is_repeated else _plain(value)
        fields[field.name] = value
    return fields


class RecordRoutes:
    def __init__(self, book: Book, keys: Keys) -> None:
        self._book = book
        self._keys = keys

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(f"/{area}/requests", self._list) for area in ("admin", "v1")),
            *(web.get(f"/{area}/requests/{{id}}", self._one) for area in ("admin", "v1")),
            web.get("/admin/stats", self._totals),
        ]

    def _wanted(self, request: web.Request) -> tuple[RecordFilter, bytes]:
        """The records that the caller asks for and may see, and the caller's tenant."""
        # Without API keys all callers are one tenant, whose records an admin key is meant to guard.
        if not self._keys.tenants:
            self._keys.check_admin(request.headers)
        tenant, everyone = self._keys.tenant(request.headers), request.path.startswith("/admin/")
        return RecordFilter(tenant=None if everyone else tenant, id=request.match_info.get("id")), tenant

    async def _list(self, request: web.Request) -> web.Response:
        wanted, tenant = self._wanted(request)
        limit = request.query.get("limit", "").strip() or str(DEFAULT_LIMIT)
        if not (limit.isdecimal() and len(limit) < 10 and int(limit)):
            raise BadRequest("`limit` must be a whole number from 1 to 999999999", param="limit")
        return json_response({"requests": list(map(_plain, await self._book.read(wanted, int(limit), tenant)))})

    async def _one(self, request: web.Request) -> web.Response:
        return json_response(_plain(await self._book.find(*self._wanted(request))))

    async def _totals(self, _request: web.Request) -> web.Response:
        return json_response(_plain(await self._book.totals()))
