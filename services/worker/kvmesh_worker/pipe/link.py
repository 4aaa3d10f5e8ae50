"""The pipes to an engine's process: lines out, lines in, and noticing that it has died, hangs or talks nonsense."""

import asyncio
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import structlog

from kvmesh.child import Child
from kvmesh.tasks import Background
from kvmesh_worker.engine import EngineDown
from kvmesh_worker.pipe import protocol
from kvmesh_worker.pipe.protocol import Features, Line, Nonsense, Remark, Token

log = structlog.get_logger()

_QUIT_SECONDS = 3
_GLANCE_SECONDS = 0.5
_START_SECONDS = 120
_LEAST_SECONDS = 10
# An answer may take this many times as long as expected, and that many times longer again while the engine computes.
_SLACK = 10


class Link:
    """One command at a time: its caller holds `turn`, and reads all of the answer."""

    def __init__(self, child: Child, timeout: float | None) -> None:
        self.pid = child.pid
        self.turn = asyncio.Lock()
        self._child = child
        child.echo = lambda line: log.info("the engine says", line=line.decode(errors="replace"))
        self._timeout = timeout
        # Read as they come, so that a slow client never stalls the engine. None follows the last.
        self._lines: asyncio.Queue[Line | None] = asyncio.Queue()
        self._fault = ""
        self._broken = asyncio.Event()
        self._awaited = True
        self._tokens_due = 0
        # Seconds that the awaited line may take with no CPU time spent, and at all. Loading may take any time.
        self._patience = timeout or _START_SECONDS, math.inf
        self._heard = time.monotonic()
        self._tasks = Background()
        self._tasks.spawn(self._read())
        self._tasks.spawn(self._watch())

    @classmethod
    async def open(cls, command: Sequence[str], environment: Mapping[str, str], timeout: float | None) -> Link:
        """`timeout` replaces our own judgement of how long the engine may be silent."""
        return cls(await Child.start(command, env=environment, talk=True), timeout)

    async def close(self) -> None:
        healthy = not self._fault
        self.fail("it has been stopped")
        await self._tasks.cancel()
        if healthy:
            self._child.write(b"QUIT\n")
            with suppress(TimeoutError):
                async with asyncio.timeout(_QUIT_SECONDS):
                    await self._child.wait()
        await self._child.stop(grace=0)

    def fail(self, reason: str) -> EngineDown:
        """Ends this run of the engine. The first reason counts."""
        self._fault = self._fault or reason
        self._broken.set()
        self._lines.put_nowait(None)
        return EngineDown(f"the engine failed: {self._fault}")

    async def failed(self) -> str:
        """Waits for a fault, and returns it with the engine's last words."""
        await self._broken.wait()
        await self._child.stop(grace=0.2)
        return f"{self._fault}\n{self._child.last_output()}".strip()

    def send(self, line: str, *, seconds: float = 0, tokens: int = 0) -> None:
        """Sends a command whose first line is expected in `seconds`, and which may emit that many `tokens`."""
        if self._fault:
            raise self.fail(self._fault)
        idle = _LEAST_SECONDS + _SLACK * seconds
        self._patience = (self._timeout, self._timeout) if self._timeout else (idle, _SLACK * idle)
        self._awaited, self._tokens_due, self._heard = True, tokens, time.monotonic()
        self.interject(line)

    def interject(self, line: str) -> None:
        """Sends a command that has no answer of its own."""
        self._child.write(os.fsencode(line) + b"\n")

    async def receive(self) -> Line:
        if (line := await self._lines.get()) is None:
            raise self.fail(self._fault)
        return line

    async def _read(self) -> None:
        try:
            while data := await self._child.read_line():
                self._take(protocol.parse(data), data)
            # An engine may close its output a moment before it exits, or never exit.
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    self.fail(f"it exited with status {await self._child.wait()}")
            self.fail("it closed its output")
        except Nonsense as error:
            self.fail(str(error))
        except ValueError:
            self.fail("it printed an endless line")

    def _take(self, line: Line, data: bytes) -> None:
        if isinstance(line, Remark):
            self._child.note(data)
            return
        if isinstance(line, Token):
            self._tokens_due -= 1
        if not self._awaited or self._tokens_due < 0:
            raise Nonsense(f"it printed a {data.split()[0].decode(errors='replace')} line that nothing had asked for")
        self._awaited, self._heard = isinstance(line, Token | Features), time.monotonic()
        self._lines.put_nowait(line)

    async def _watch(self) -> None:
        """A long prompt is as silent as a hang, but uses CPU time."""
        cpu, worked = 0.0, 0.0
        while not self._fault:
            await asyncio.sleep(_GLANCE_SECONDS)
            now, (idle, silent) = time.monotonic(), self._patience
            if not self._awaited or now - self._heard < _GLANCE_SECONDS:
                continue
            if abs((used := await asyncio.to_thread(self._child.cpu_seconds)) - cpu) >= 0.05:
                cpu, worked = used, now
            if self._awaited and now - max(self._heard, worked) > idle:
                self.fail(f"it has not answered or computed for {idle:.0f} s")
            elif self._awaited and now - self._heard > silent:
                self.fail(f"it has not answered for {silent:.0f} s")
