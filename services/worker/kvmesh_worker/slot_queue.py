"""Hands out the right to use a slot, oldest request first."""

import asyncio
from bisect import insort
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class TurnedAway(Exception):
    """The request should be placed again."""

    def __init__(self, *, full: bool = False) -> None:
        self.full = full


class SlotQueue:
    def __init__(self, slots: int) -> None:
        self.free = slots
        self.open = True
        self._waiting: list[tuple[float, asyncio.Future[bool]]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def close(self) -> None:
        self.open = False
        while self._waiting:
            self._answer_oldest(granted=False)

    def _answer_oldest(self, *, granted: bool) -> None:
        _, answer = self._waiting.pop(0)
        if not answer.cancelled():
            self.free -= granted
            answer.set_result(granted)

    def _release(self) -> None:
        self.free += 1
        while self.free and self._waiting:
            self._answer_oldest(granted=True)

    @asynccontextmanager
    async def turn(self, arrived: float, patience: float, queued: Callable[[], None]) -> AsyncIterator[None]:
        """Inside, at least one slot has no job. Raises TimeoutError after waiting `patience` seconds."""
        if not self.open:
            raise TurnedAway
        if self.free:
            self.free -= 1
        else:
            await self._wait(arrived, patience, queued)
        try:
            yield
        finally:
            self._release()

    async def _wait(self, arrived: float, patience: float, queued: Callable[[], None]) -> None:
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        insort(self._waiting, (arrived, answer), key=lambda entry: entry[0])
        try:
            queued()
            async with asyncio.timeout(patience):
                granted = await answer
        except BaseException:
            if (arrived, answer) in self._waiting:
                self._waiting.remove((arrived, answer))
            elif not answer.cancelled() and answer.result():
                self._release()
            raise
        if not granted:
            raise TurnedAway
