"""Child processes that cannot outlive their parent, on Linux and macOS, even if it gets SIGKILL."""

import asyncio
import os
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

from kvmesh.errors import SetupError

# The shell leaves a watcher in the child's process group and then becomes the child. The watcher blocks on a pipe
# that only the parent holds open. When that closes, the group gets two seconds to stop and is then killed.
_WATCHER = """trap '' TERM; read _; kill -TERM 0; i=0
while [ $i -lt 20 ] && kill -0 "$1"; do sleep 0.1; i=$((i + 1)); done; kill -KILL 0"""
_TETHER = 'exec 3<&0 </dev/null; /bin/sh -c "$1" tether $$ <&3 >/dev/null 2>&1 & shift; exec "$@" 3<&-'
# The same for a child that keeps its input. The shell's own redirections reach only descriptors below 10.
_TALKING_TETHER = '/bin/sh -c "$1" tether $$ </dev/fd/{} >/dev/null 2>&1 & shift; exec "$@"'
_LOG_LINES = 20
_LONGEST_LINE = 1 << 20


class Child:
    def __init__(self, process: asyncio.subprocess.Process, lifeline: int) -> None:
        self.pid = process.pid
        # Is given each line that is kept for `last_output`.
        self.echo: Callable[[bytes], None] = lambda line: None
        self._process = process
        self._lines: deque[bytes] = deque(maxlen=_LOG_LINES)
        self._ended = asyncio.create_task(self._reap(lifeline))

    @classmethod
    async def start(
        cls, command: Sequence[str], *, env: Mapping[str, str] | None = None, capture: bool = False, talk: bool = False
    ) -> Child:
        """With `capture` the output is kept for `last_output`; otherwise it goes where the parent's does.

        With `talk`, only stderr is kept, and stdin and stdout serve `write` and `read_line`.
        """
        watched, lifeline = os.pipe()
        try:
            process = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _TALKING_TETHER.format(watched) if talk else _TETHER, "kvmesh", _WATCHER, *command),
                stdin=subprocess.PIPE if talk else watched,
                stdout=subprocess.PIPE if capture or talk else None,
                stderr=subprocess.PIPE if talk else subprocess.STDOUT if capture else None,
                pass_fds=[watched] if talk else [],
                limit=_LONGEST_LINE,
                env=env,
                start_new_session=True,
            )
        except OSError as error:
            os.close(lifeline)
            raise SetupError(f"cannot start {command[0]}: {error.strerror}") from error
        finally:
            os.close(watched)
        return cls(process, lifeline)

    async def _reap(self, lifeline: int) -> int:
        reading = asyncio.create_task(self._read_output())
        try:
            return await self._process.wait()
        finally:
            self._kill_group()
            os.close(lifeline)
            await reading

    def _kill_group(self) -> None:
        """With the child's own children, which would keep its pipes open."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    async def _read_output(self) -> None:
        unfinished, output = b"", self._process.stderr or self._process.stdout
        while output and (data := await output.read(1 << 16)):
            *lines, unfinished = (unfinished[-4096:] + data).split(b"\n")
            for line in lines:
                self.note(line)
        self.note(unfinished)

    def note(self, line: bytes) -> None:
        """Adds to `last_output`."""
        if line := line[:4096].rstrip():
            self._lines.append(line)
            self.echo(line)

    def write(self, data: bytes) -> None:
        """Never waits. A child that has gone shows in `read_line`."""
        if (pipe := self._process.stdin) and not pipe.is_closing():
            pipe.write(data)

    async def read_line(self) -> bytes:
        """Empty at the end. Raises ValueError for a line that is too long."""
        assert self._process.stdout
        return await self._process.stdout.readline()

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # The program that we started may be a script around the real one.
            return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))
        return 0

    @property
    def running(self) -> bool:
        return self._process.returncode is None

    def last_output(self) -> str:
        return b"\n".join(self._lines).decode(errors="replace").strip()

    async def wait(self) -> int:
        return await asyncio.shield(self._ended)

    async def stop(self, grace: float) -> None:
        """SIGTERM, then SIGKILL after `grace` seconds."""
        with suppress(ProcessLookupError):
            self._process.terminate()
        await asyncio.wait([self._ended], timeout=grace)
        if not self._ended.done():
            self._kill_group()
        await self.wait()
