"""Lets a worker offer a model that is loaded only when a request comes."""

import asyncio

from kvmesh.errors import ApiError
from kvmesh.tasks import Notifier


class Standby:
    def __init__(self, changed: Notifier) -> None:
        # Empty unless a request could have the model loaded.
        self.model = ""
        self.wanted = asyncio.Event()
        self._changed = changed
        self._failure: ApiError | None = None

    def offer(self, model: str) -> None:
        if model != self.model:
            self.model = model
            self._changed.notify()

    def fail(self, error: ApiError) -> None:
        """Ends the requests that wait for the model."""
        self.wanted.clear()
        self._failure = error
        self._changed.notify()

    async def ask(self) -> None:
        """Returns at the worker's next change, which may be that the model runs."""
        before = self._failure
        self.wanted.set()
        await self._changed.wait()
        if self._failure and self._failure is not before:
            raise self._failure
