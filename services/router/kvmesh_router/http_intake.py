"""Takes HTTP requests in: their paths as they were meant, and their bodies as UTF-8 and within the limits."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from aiohttp import hdrs, web
from aiohttp.http import RawRequestMessage
from aiohttp.typedefs import Handler

from kvmesh import rpc
from kvmesh.errors import BadRequest
from kvmesh_router import limits, spelling
from kvmesh_router.room import Room, Share

# For a request's headers, counted from the connection or its last response. Proxies keep idle ones for up to 90.
HEADER_SECONDS = 120
# How far a body may fall behind the slowest rate.
BODY_SECONDS = 60
_SLOWEST_BYTES_A_SECOND = 4 << 10
_LINGER_SECONDS = 10
_SHARE = web.RequestKey("share", Share)


class _Request(web.Request):
    async def read(self) -> bytes:
        """Can be called once. Raises ApiError."""
        limits.check_size(self.content_length or 0)
        body = await self._receive()
        # Windows tools write a byte-order mark, or UTF-16.
        if (encoding := json.detect_encoding(body)) != "utf-8":
            try:
                body = body.decode(encoding).encode()
            except UnicodeError as error:
                raise BadRequest(f"the body is not valid JSON: {error}") from None
        limits.check_json(body)
        return body

    async def _receive(self) -> bytes:
        pieces, share, clock = bytearray(), self[_SHARE], asyncio.get_running_loop().time
        deadline = clock() + BODY_SECONDS
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                while piece := await self.content.readany():
                    limits.check_size(share.size + len(piece))
                    share.grow(len(piece))
                    pieces += piece
                    if not self.content.at_eof():
                        deadline = min(clock() + BODY_SECONDS, deadline + len(piece) / _SLOWEST_BYTES_A_SECOND)
                        timeout.reschedule(deadline)
                        # What is being decompressed is always ready, so reading it never yields.
                        await asyncio.sleep(0)
            return bytes(pieces)
        except TimeoutError:
            raise BadRequest(f"the body came too slowly, and stopped at {share.size:,} bytes", status=408) from None
        finally:
            # An error's traceback keeps this frame alive.
            pieces.clear()


async def _discard_compressed(request: web.Request) -> None:
    """A client may not read its answer until it has sent all. aiohttp would decompress the rest, however much."""
    with suppress(TimeoutError, web.RequestPayloadError):
        async with asyncio.timeout(_LINGER_SECONDS):
            left = rpc.MAX_BODY_BYTES
            while left > 0 and (piece := await request.content.readany()):
                left -= len(piece)
                await asyncio.sleep(0)
    request.content.set_exception(web.RequestPayloadError("the rest is not read"))


class Runner(web.AppRunner):
    def __init__(self, app: web.Application, room: Room, shutdown_seconds: float) -> None:
        super().__init__(
            app,
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=shutdown_seconds,
            keepalive_timeout=HEADER_SECONDS,
        )
        self._routes = {resource.canonical for resource in app.router.resources()}

        @web.middleware
        async def sharing(request: web.Request, handler: Handler) -> web.StreamResponse:
            with Share(room) as request[_SHARE]:
                response = await handler(request)
            if hdrs.CONTENT_ENCODING in request.headers and not request.content.is_eof():
                with suppress(ConnectionError):
                    await response.prepare(request)
                    await response.write_eof()
                    await _discard_compressed(request)
            return response

        app.middlewares.insert(0, sharing)

    async def setup(self) -> None:
        await super().setup()
        assert self.server
        self.server.request_factory = self._request

    def _request(self, message: RawRequestMessage, *rest: Any) -> web.Request:
        given = message.url.raw_path
        if (path := spelling.meant(given, self._routes, message.headers.get(hdrs.USER_AGENT, ""))) != given:
            message = message._replace(url=message.url.with_path(path, encoded=True, keep_query=True))
        payload, protocol, writer, task = rest
        return _Request(message, payload, protocol, writer, task, asyncio.get_running_loop())
