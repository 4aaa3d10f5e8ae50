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
    slots: int
    granted: asyncio.Future[bool]


class SlotQueue:
    def __init__(self, slots: int) -> None:
        self.free = self._slots = slots
        self.open = True
        self._waiting: list[_Waiter] = []
        self._running: Counter[bytes] = Counter()
        self._last_turn: dict[bytes, float] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def close(self) -> None:
        self.open = False
        while self._waiting:
            if not (granted := self._waiting.pop().granted).done():
                granted.set_result(False)

    def _grant(self) -> None:
        """The next in line keeps the others waiting until there are enough slots for it."""
        while waiting := [waiter for waiter in self._waiting if not waiter.granted.done()]:
            waiter = min(waiting, key=lambda w: (self._running[w.tenant], self._last_turn.get(w.tenant, 0), w.arrived))
            if waiter.slots > self.free:
                return
            self._waiting.remove(waiter)
            self.free -= waiter.slots
            self._running[waiter.tenant] += 1
            self._last_turn[waiter.tenant] = time.monotonic()
            waiter.granted.set_result(True)

    @asynccontextmanager
    async def turn(
        self,
        arrived: float,
        patience: float,
        queued: Callable[[], None],
        tenant: bytes = b"",
        *,
        everything: bool = False,
    ) -> AsyncIterator[None]:
        """Inside, at least one slot has no job, or with `everything` none has.

        Raises TimeoutError after waiting `patience` seconds.
        """
        if not self.open:
            raise TurnedAway
        waiter = _Waiter(arrived, tenant, self._slots if everything else 1, asyncio.get_running_loop().create_future())
        self._waiting.append(waiter)
        try:
            self._grant()
            if not waiter.granted.done():
                queued()
                async with asyncio.timeout(patience):
                    await waiter.granted
            if not waiter.granted.result():
                raise TurnedAway
            yield
        finally:
            if waiter in self._waiting:
                self._waiting.remove(waiter)
            elif not waiter.granted.cancelled() and waiter.granted.result():
                self.free += waiter.slots
                self._running[tenant] -= 1
            self._grant()
