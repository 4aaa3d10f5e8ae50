"""The HTTP routes."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import PurePosixPath

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from kvmesh import rpc
from kvmesh.errors import ApiError, BadRequest, NotFound
from kvmesh.logs import REQUEST_ID_HEADER, current_request_id
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router import admin, engine_request, page
from kvmesh_router.access import Keys
from kvmesh_router.decoding import decode
from kvmesh_router.dialects.dialect import Dialect, Enough
from kvmesh_router.dialects.messages import MESSAGES
from kvmesh_router.dialects.relayed import native, openai
from kvmesh_router.dialects.responses import RESPONSES
from kvmesh_router.engine_request import Address
from kvmesh_router.event_stream import EventStream
from kvmesh_router.fleet import Fleet
from kvmesh_router.gateway import Gateway
from kvmesh_router.handlers import JSON, RETRY_SOON, SOURCE_HEADER, TENANT, json_response
from kvmesh_router.monitor import HEALTH_PATHS
from kvmesh_router.origins import Origins
from kvmesh_router.records.book import Book
from kvmesh_router.records.visit import Visit

_GENERATING = {
    **dict.fromkeys(("/v1/chat/completions", "/chat/completions"), openai(pb.ENDPOINT_CHAT)),
    "/v1/completions": openai(pb.ENDPOINT_COMPLETION),
    "/v1/messages": MESSAGES,
    **dict.fromkeys(("/v1/responses", "/responses"), RESPONSES),
    **dict.fromkeys(("/completion", "/completions"), native(pb.ENDPOINT_NATIVE_COMPLETION)),
    "/infill": native(pb.ENDPOINT_INFILL),
    "/v1/embeddings": native(pb.ENDPOINT_EMBEDDINGS),
    **dict.fromkeys(("/embeddings", "/embedding"), native(pb.ENDPOINT_NATIVE_EMBEDDINGS)),
    **dict.fromkeys(("/v1/rerank", "/rerank", "/v1/reranking", "/reranking"), native(pb.ENDPOINT_RERANK)),
}
_COUNTING = {"/v1/messages/count_tokens": MESSAGES, "/v1/responses/input_tokens": RESPONSES}
_DIALECTS = _GENERATING | _COUNTING
_RECORDED = {*_GENERATING, "/chat"}
# Listed one by one, so that a newer engine's fields cannot give away anything of its machine.
_PUBLIC_PROPS = (
    *("default_generation_settings", "total_slots", "model_alias", "model_ftype", "modalities", "media_marker"),
    *("chat_template", "chat_template_tool_use", "chat_template_caps", "bos_token", "eos_token", "build_info"),
)


def _refusal(request: web.Request, error: ApiError) -> web.Response:
    dialect = _DIALECTS.get(request.path, MESSAGES if "anthropic-version" in request.headers else None)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: RETRY_SOON}.get(error.status)
    body = dialect.error_body(error) if dialect else error.body()
    return web.Response(status=error.status, body=body, content_type=JSON, headers=headers)


async def _handle(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Raises aiohttp's own refusals as ApiError."""
    try:
        return await handler(request)
    except web.HTTPNotFound:
        raise NotFound(f"there is no route {request.path}") from None
    except web.HTTPClientError as error:
        raise BadRequest(error.text or error.reason, status=error.status) from None
    except web.RequestPayloadError as error:
        raise BadRequest(f"the body cannot be read: {' '.join(str(error).split())}") from None


class Facade:
    def __init__(self, fleet: Fleet, gateway: Gateway, keys: Keys, origins: Origins, book: Book) -> None:
        self._fleet = fleet
        self._gateway = gateway
        self._keys = keys
        self._origins = origins
        self._book = book
        self._started = datetime.now(UTC).replace(microsecond=0)

    def application(self, *further: Iterable[web.RouteDef]) -> web.Application:
        app = web.Application(middlewares=[self._frame])
        app.on_response_prepare.append(self._add_headers)
        app.add_routes(
            [
                *(web.post(path, partial(self._generate, dialect)) for path, dialect in _GENERATING.items()),
                *(web.post(path, partial(self._count_tokens, dialect)) for path, dialect in _COUNTING.items()),
                *(web.post(path, self._query) for path in ("/tokenize", "/detokenize", "/apply-template")),
                *(web.get(path, self._models) for path in ("/v1/models", "/models")),
                web.get("/props", self._props),
                web.get("/admin/workers", self._workers),
                web.post("/admin/workers/{id}/{action:drain|resume}", self._drain_or_resume),
                *page.routes(),
                *(route for routes in further for route in routes),
            ]
        )
        return app

    @web.middleware
    async def _frame(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Gives each request its id, its tenant and its record, and each error its dialect's shape."""
        rpc.begin_request(request.headers)
        try:
            # A page cannot know a key, so with keys any name and any reverse proxy will do.
            if not self._keys.tenants:
                self._origins.check(request.host, request.headers.get("Origin", ""))
            if request.method == "OPTIONS":
                return web.Response(status=204)
            if request.path.startswith("/admin/"):
                self._keys.check_admin(request.headers)
            elif request.path not in HEALTH_PATHS and request.path not in page.PATHS:
                request[TENANT] = self._keys.tenant(request.headers)
            if request.method != "POST" or request.path not in _RECORDED:
                return await _handle(request, handler)
            with self._book.recording(request.path, request[TENANT]) as visit:
                response = await _handle(request, handler)
                visit.status = visit.status or response.status
                return response
        except ApiError as error:
            return _refusal(request, error)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(
            {REQUEST_ID_HEADER: current_request_id(), **self._origins.cors_headers(request.headers)}
        )
        if source := Visit.current().source:
            response.headers[SOURCE_HEADER] = source

    async def _models(self, request: web.Request) -> web.Response:
        names = self._fleet.models()
        if "anthropic-version" in request.headers:
            entry = {"type": "model", "created_at": self._started, "lifecycle": "active"}
            ends = {"first_id": min(names, default=None), "last_id": max(names, default=None), "has_more": False}
            return json_response({"data": [{"id": name, "display_name": name, **entry} for name in names], **ends})
        entry = {"object": "model", "created": int(self._started.timestamp()), "owned_by": "kvmesh"}
        return json_response({"object": "list", "data": [{"id": name, **entry} for name in names]})

    async def _workers(self, _request: web.Request) -> web.Response:
        return json_response({"workers": admin.workers(self._fleet)})

    async def _drain_or_resume(self, request: web.Request) -> web.Response:
        drained = request.match_info["action"] == "drain"
        return json_response(await admin.set_drained(self._fleet, request.match_info["id"], drained=drained))

    async def _props(self, request: web.Request) -> web.Response:
        props = msgspec.json.decode(await self._gateway.query("/props", request.query.get("model"), b""))
        public = {name: props[name] for name in _PUBLIC_PROPS if name in props}
        return json_response({**public, "model_path": PurePosixPath(props.get("model_path", "")).name})

    async def _query(self, request: web.Request) -> web.Response:
        body = await request.read()
        if request.path == "/apply-template":
            engine_request.parse(body, pb.ENDPOINT_CHAT, request[TENANT])
        answer = await self._gateway.query(request.path, decode(body, Address).model, body)
        return web.Response(body=answer, content_type=JSON)

    async def _count_tokens(self, dialect: Dialect, request: web.Request) -> web.Response:
        parsed, _ = dialect.read(await request.read(), request[TENANT])
        count = {"input_tokens": len(await self._gateway.render(parsed))}
        return json_response({"object": "response.input_tokens", **count} if dialect is RESPONSES else count)

    async def _generate(self, dialect: Dialect, request: web.Request) -> web.StreamResponse:
        parsed, reply = dialect.read(await request.read(), request[TENANT])
        if reply.stream:
            return await EventStream(request, reply).run(self._gateway, parsed)

        async def keep(data: bytes) -> None:
            reply.feed(data)

        with suppress(Enough):
            await self._gateway.generate(parsed, keep)
        return web.Response(body=reply.end(), content_type=JSON)
