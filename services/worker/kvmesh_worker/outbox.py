"""Carries a request's events to its caller. The engine never waits for a write, and fast tokens share one."""

import time
from collections import deque
from collections.abc import Awaitable, Callable

from kvmesh.tasks import Notifier
from kvmesh.v1 import worker_pb2 as pb

# The first token goes at once; later ones at most this often, since each write takes CPU from the engine.
_FLUSH_SECONDS = 0.008
# How much longer tokens wait for another to take them along: that wakes us anyway, and a timer interrupts the engine.
_LINGER_SECONDS = 0.008
_MOST_BUFFERED = 8 << 20


class Outbox:
    def __init__(self) -> None:
        self._items: deque[pb.GenerateEvent | bytearray] = deque()
        self._closed = False
        self._next_body = 0.0
        self._ready = Notifier()
        self._taken = Notifier()

    def put(self, event: pb.GenerateEvent) -> None:
        self._items.append(event)
        self._ready.notify()

    async def put_body(self, data: bytes) -> None:
        while self._items and isinstance(body := self._items[-1], bytearray):
            if len(body) < _MOST_BUFFERED:
                body += data
                if time.monotonic() >= self._next_body:
                    self._ready.notify()
                return
            await self._taken.wait()
        self._items.append(bytearray(data))
        self._ready.notify()

    def close(self) -> None:
        self._closed = True
        self._ready.notify()

    async def deliver(self, write: Callable[[pb.GenerateEvent], Awaitable[None]]) -> None:
        """Returns when the outbox is closed and empty."""
        while self._items or not self._closed:
            if not self._items:
                await self._ready.wait()
            elif isinstance(self._items[0], pb.GenerateEvent):
                await write(self._items[0])
                self._items.popleft()
            elif len(self._items) == 1 and not self._closed and (early := self._next_body - time.monotonic()) > 0:
                await self._ready.wait(early + _LINGER_SECONDS)
            else:
                body = bytes(self._items[0])
                self._items.popleft()
                self._taken.notify()
                self._next_body = time.monotonic() + _FLUSH_SECONDS
                await write(pb.GenerateEvent(body=body))
