"""Sends a reply as server-sent events, with heartbeats while there is nothing to send."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from aiohttp import web

from kvmesh.errors import ApiError
from kvmesh_router.dialects.dialect import Enough, Reply
from kvmesh_router.dispatch import Emit
from kvmesh_router.gateway import Gateway
from kvmesh_router.records.visit import Visit
from kvmesh_router.task import ClientRequest

# The first heartbeat commits the status 200, so errors get this long to come as HTTP errors.
HEARTBEAT_SECONDS = 5
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream:
    def __init__(self, http: web.Request, reply: Reply) -> None:
        self._http = http
        self._reply = reply
        self._response = web.StreamResponse(headers=_HEADERS)
        self._last_write = time.monotonic()

    async def run(self, gateway: Gateway, request: ClientRequest) -> web.StreamResponse:
        return await self.relay(partial(gateway.generate, request))

    async def relay(self, generate: Callable[[Emit], Awaitable[object]]) -> web.StreamResponse:
        """Sends the reply to what `generate` emits. Raises ApiError while nothing has been sent."""
        beating = asyncio.create_task(self._beat())
        with suppress(ConnectionError):
            try:
                with suppress(Enough), Visit.current().noting_failure():
                    await generate(lambda data: self._write(self._reply.feed(data)))
                last = self._reply.end()
            except ApiError as error:
                if not self._response.prepared:
                    raise
                last = self._reply.failure(error)
            finally:
                beating.cancel()
            await self._response.prepare(self._http)
            await self._response.write_eof(last)
        return self._response

    async def _write(self, events: bytes) -> None:
        if events:
            self._last_write = time.monotonic()
            await self._response.prepare(self._http)
            await self._response.write(events)

    async def _beat(self) -> None:
        with suppress(ConnectionError):
            while True:
                if (remaining := self._last_write + HEARTBEAT_SECONDS - time.monotonic()) > 0:
                    await asyncio.sleep(remaining)
                else:
                    await self._write(self._reply.heartbeat())
