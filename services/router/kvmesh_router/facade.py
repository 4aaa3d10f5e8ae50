"""The HTTP routes."""

import re
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial

import grpc
import msgspec
import structlog
from aiohttp import web

from kvmesh import rpc
from kvmesh.errors import ApiError, BadGateway, BadRequest, NotFound, Unavailable
from kvmesh.logs import REQUEST_ID_HEADER, bind_request_id, current_request_id
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router import openai_request
from kvmesh_router.choices import Choices
from kvmesh_router.dispatch import Dispatch
from kvmesh_router.fleet import Fleet, Link
from kvmesh_router.origins import check_origin

log = structlog.get_logger()

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_JSON = "application/json"
_EVENT_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type=_JSON)


def _describe(link: Link) -> dict[str, object]:
    status = link.status
    return {
        "id": link.id,
        "state": pb.State.Name(status.state).removeprefix("STATE_").lower() if link.connected else "unreachable",
        "address": link.address,
        "model": status.model,
        "pid": status.pid or None,
        "engine_pid": status.engine_pid or None,
        "slots": len(status.slots),
        "busy_slots": sum(slot.busy for slot in status.slots),
        "slot_tokens": [slot.tokens for slot in status.slots],
        "unsaved_tokens": sum(slot.unsaved_tokens for slot in status.slots),
        "context": status.context,
        "queued": status.queued,
        "storage": status.storage or None,
        "store_bytes": status.store_bytes,
        "store_quota_bytes": status.store_quota_bytes,
    }


class Facade:
    def __init__(self, fleet: Fleet, *, allowed_hosts: Collection[str], workers: int, queue_seconds: float) -> None:
        """`/health` first turns 200 when `workers` workers have started."""
        self._fleet = fleet
        self._allowed_hosts = allowed_hosts
        self._awaited_workers = workers
        self._queue_seconds = queue_seconds
        self._started = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._frame], client_max_size=rpc.MAX_BODY_BYTES)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", partial(self._complete, chat=True))
        app.router.add_post("/v1/completions", partial(self._complete, chat=False))
        app.router.add_get("/admin/workers", self._workers)
        app.router.add_post("/admin/workers/{id}/{action:drain|resume}", self._drain_or_resume)
        return app

    @property
    def healthy(self) -> bool:
        links = [link for link in self._fleet.links.values() if link.connected]
        if sum(link.status.state != pb.STATE_STARTING for link in links) >= self._awaited_workers:
            self._awaited_workers = 0
        return not self._awaited_workers and any(link.ready for link in links)

    @web.middleware
    async def _frame(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Gives each request its id, and each error OpenAI's shape."""
        given = request.headers.get(REQUEST_ID_HEADER, "")
        bind_request_id(given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8))
        try:
            check_origin(request.host, request.headers.get("Origin", ""), self._allowed_hosts)
            try:
                response = await handler(request)
            except web.HTTPNotFound:
                raise NotFound(f"there is no route {request.path}") from None
            except web.HTTPClientError as error:
                raise BadRequest(error.text or error.reason, status=error.status) from None
            except web.RequestPayloadError as error:
                raise BadRequest(f"the body cannot be read: {error}") from None
        except ApiError as error:
            headers = {"Retry-After": "1"} if error.status == Unavailable.status else None
            response = web.Response(status=error.status, body=error.body(), content_type=_JSON, headers=headers)
        if not response.prepared:
            response.headers[REQUEST_ID_HEADER] = current_request_id()
        return response

    async def _health(self, _request: web.Request) -> web.Response:
        if not self.healthy:
            raise Unavailable("no worker is ready yet")
        return _json({"status": "ok"})

    async def _models(self, _request: web.Request) -> web.Response:
        entry = {"object": "model", "created": self._started, "owned_by": "kvmesh"}
        return _json({"object": "list", "data": [{"id": name, **entry} for name in self._fleet.models()]})

    async def _workers(self, _request: web.Request) -> web.Response:
        return _json({"workers": [_describe(link) for _, link in sorted(self._fleet.links.items())]})

    async def _drain_or_resume(self, request: web.Request) -> web.Response:
        link = self._fleet.links.get(request.match_info["id"])
        if not link:
            raise NotFound(f"no such worker; there are: {', '.join(sorted(self._fleet.links))}")
        metadata = rpc.call_metadata(self._fleet.trust)
        try:
            if request.match_info["action"] == "drain":
                link.update(await link.stub.Drain(pb.DrainRequest(), metadata=metadata))
            else:
                link.update(await link.stub.Resume(pb.ResumeRequest(), metadata=metadata))
        except grpc.aio.AioRpcError as error:
            raise BadGateway(f"worker {link.id}: {error.details()}") from None
        return _json(_describe(link))

    async def _complete(self, request: web.Request, *, chat: bool) -> web.StreamResponse:
        parsed = openai_request.parse(await request.read(), chat=chat)
        choices = Choices(parsed.choices)
        if not parsed.stream:
            whole = web.Response(content_type=_JSON)

            async def keep(data: bytes) -> None:
                whole.body = choices.relay_object(data)

            await self._run(parsed, choices, keep)
            return whole

        stream = web.StreamResponse(headers={**_EVENT_STREAM, REQUEST_ID_HEADER: current_request_id()})

        async def relay(events: bytes) -> None:
            # The status line waits for the first token, so that earlier errors are HTTP errors.
            await stream.prepare(request)
            await stream.write(choices.relay_events(events))

        with suppress(ConnectionError):
            try:
                await self._run(parsed, choices, relay)
            except ApiError as error:
                if not stream.prepared:
                    raise
                await stream.write_eof(b"data: " + error.body() + b"\n\n")
            else:
                await stream.write_eof(b"data: [DONE]\n\n")
        return stream

    async def _run(
        self, parsed: openai_request.ClientRequest, choices: Choices, emit: Callable[[bytes], Awaitable[None]]
    ) -> None:
        for task in parsed.tasks:
            choices.begin(first_of_prompt=task.first_of_prompt)
            try:
                worker, outcome = await Dispatch(self._fleet, task, emit, self._queue_seconds).run()
            except ApiError as error:
                log.info("failed", status=error.status)
                raise
            log.info(
                "answered",
                worker=worker,
                source=outcome.source,
                prompt_tokens=outcome.prompt_tokens,
                reused_tokens=outcome.reused_tokens,
            )
