"""Hands out the right to use a slot: to the tenant that has had least, and within a tenant to the oldest request."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass


class TurnedAway(Exception):
    """The request should be placed again."""

    def __init__(self, *, full: bool = False) -> None:
        self.full = full


@dataclass(eq=False)
class _Waiter:
    arrived: float
    tenant: bytes
    granted: asyncio.Future[bool]


class SlotQueue:
    def __init__(self, slots: int) -> None:
        self.free = slots
        self.open = True
        self._waiting: list[_Waiter] = []
        self._running: Counter[bytes] = Counter()
        self._last_turn: dict[bytes, float] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def close(self) -> None:
        self.open = False
        while self._waiting:
            if not (granted := self._waiting.pop().granted).cancelled():
                granted.set_result(False)

    def _take(self, tenant: bytes) -> None:
        self.free -= 1
        self._running[tenant] += 1
        self._last_turn[tenant] = time.monotonic()

    def _release(self, tenant: bytes) -> None:
        self.free += 1
        self._running[tenant] -= 1
        while self.free and self._waiting:
            waiter = min(
                self._waiting, key=lambda w: (self._running[w.tenant], self._last_turn.get(w.tenant, 0), w.arrived)
            )
            self._waiting.remove(waiter)
            if not waiter.granted.cancelled():
                self._take(waiter.tenant)
                waiter.granted.set_result(True)

    @asynccontextmanager
    async def turn(
        self, arrived: float, patience: float, queued: Callable[[], None], tenant: bytes = b""
    ) -> AsyncIterator[None]:
        """Inside, at least one slot has no job. Raises TimeoutError after waiting `patience` seconds."""
        if not self.open:
            raise TurnedAway
        if self.free:
            self._take(tenant)
        else:
            await self._wait(_Waiter(arrived, tenant, asyncio.get_running_loop().create_future()), patience, queued)
        try:
            yield
        finally:
            self._release(tenant)

    async def _wait(self, waiter: _Waiter, patience: float, queued: Callable[[], None]) -> None:
        self._waiting.append(waiter)
        try:
            queued()
            async with asyncio.timeout(patience):
                granted = await waiter.granted
        except BaseException:
            if waiter in self._waiting:
                self._waiting.remove(waiter)
            elif not waiter.granted.cancelled() and waiter.granted.result():
                self._release(waiter.tenant)
            raise
        if not granted:
            raise TurnedAway
