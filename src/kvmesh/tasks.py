"""The asyncio patterns that the services share."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

import structlog

log = structlog.get_logger()


class Background:
    """Tasks that nobody awaits. Unlike in a TaskGroup, one that fails is logged and the others go on."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def spawn[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.error("background task failed", exc_info=task.exception())

    async def join(self) -> None:
        """Waits for the tasks that are running now."""
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.join()


class Notifier:
    """Wakes everything that waits for the next change."""

    def __init__(self) -> None:
        self.changes = 0
        self._event = asyncio.Event()

    def notify(self) -> None:
        self.changes += 1
        self._event.set()
        self._event.clear()

    async def wait(self, timeout: float | None = None, *, since: int | None = None) -> None:
        """With `since`, an earlier value of `changes`, a change in between is not missed."""
        if since in (None, self.changes):
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._event.wait()


async def uninterrupted[T](work: Awaitable[T]) -> T:
    """Lets `work` finish before a cancellation takes effect: for work that cannot be stopped halfway."""
    task = asyncio.ensure_future(work)
    cancelled: asyncio.CancelledError | None = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from (None if task.cancelled() else task.exception())
    return task.result()


async def in_thread[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Unlike `asyncio.to_thread`, never leaves the function running behind a cancelled caller."""
    call = partial(copy_context().run, function, *args, **kwargs)
    return await uninterrupted(asyncio.get_running_loop().run_in_executor(None, call))


async def race(*works: Coroutine[Any, Any, object]) -> None:
    """Runs until the first of `works` ends, raises what that raised, and cancels the others."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


def interrupt_on_sigterm() -> None:
    """Makes SIGTERM clean up as Ctrl-C does."""
    # A script's background jobs inherit an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


def stop_signal() -> asyncio.Event:
    """An event that SIGTERM, Ctrl-C and a closed terminal set."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # Under nohup, a hang-up is meant to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
