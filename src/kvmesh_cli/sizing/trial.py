"""One launch of the probe: starts an engine, times it, and says how it ended."""

import asyncio
import re
import secrets
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil

from kvmesh.child import Child
from kvmesh.tasks import race
from kvmesh_cli.options import LOOPBACK
from kvmesh_cli.sizing.search import Trial, Verdict
from kvmesh_worker.sizing.machine import nvidia_smi, read_memory

_SAMPLE_TOKENS = 32
_PAUSE_SECONDS = 0.7
_TEXT = "One, two, three, four, five, six, seven, eight, nine, ten. "
# The engine is stopped before the kernel has to choose something to kill.
_LAST_FREE_BYTES = 128 << 20
_ALLOCATION_FAILED = re.compile(
    r"out of memory|OutOf\w*Memory|bad_alloc|(failed|unable) to allocate|cannot allocate memory|insufficient memory",
    re.I,
)


@dataclass(frozen=True)
class Method:
    # Without the context, the KV type and the port.
    command: tuple[str, ...]
    environment: Mapping[str, str]
    fill: int
    fill_context: bool
    samples: int
    slow_share: float
    memory_limit: int | None
    timeout: float


class _Ended(Exception):
    def __init__(self, verdict: Verdict, detail: str) -> None:
        super().__init__(detail)
        self.verdict = verdict


def generated_tokens(samples: int) -> int:
    """The room that a trial needs beyond its fill: a warm-up, two rounds of samples, and the end of a full context."""
    return _SAMPLE_TOKENS * (2 * samples + 3)


class _Launch:
    def __init__(self, method: Method, trial: Trial, child: Child, client: httpx.AsyncClient) -> None:
        self.trial = trial
        self._method = method
        self._child = child
        self._client = client
        self._prompt: list[int] = []

    def _processes(self) -> list[psutil.Process]:
        """A wrapper script has the engine as its child."""
        with suppress(psutil.Error):
            leader = psutil.Process(self._child.pid)
            return [leader, *(each for each in leader.children(recursive=True) if each.name() not in ("sh", "sleep"))]
        return []

    def _check_memory(self, processes: list[psutil.Process]) -> None:
        with suppress(psutil.Error):
            resident = sum(process.memory_info().rss for process in processes)
            self.trial = replace(self.trial, memory_bytes=max(resident, self.trial.memory_bytes))
        if self._method.memory_limit and self.trial.memory_bytes > self._method.memory_limit:
            raise _Ended(Verdict.OUT_OF_MEMORY, "it passed --memory-limit")
        if read_memory()[1] < _LAST_FREE_BYTES:
            raise _Ended(Verdict.OUT_OF_MEMORY, "the machine's memory ran out")

    async def watch_memory(self) -> None:
        while True:
            # Listing processes is slow enough to disturb the timing.
            processes = self._processes()
            for _ in range(20):
                self._check_memory(processes)
                await asyncio.sleep(0.025)

    def _listens(self) -> bool:
        """Another program may have taken the port since we chose it."""
        with suppress(psutil.Error):
            sockets = [each for process in self._processes() for each in process.net_connections("tcp")]
            return any(s.status == psutil.CONN_LISTEN and s.laddr.port == self._client.base_url.port for s in sockets)
        return False

    async def _loaded(self) -> None:
        async with asyncio.timeout(self._method.timeout):
            while not (self._listens() and (await self._client.get("/health")).is_success):
                if not self._child.running:
                    raise _Ended(Verdict.FAILED, "it did not start")
                await asyncio.sleep(0.05)

    async def _call(self, route: str, body: object = None, *, patient: bool = False) -> Any:
        async with asyncio.timeout(None if patient else self._method.timeout):
            response = await self._client.request("POST" if body else "GET", route, json=body)
        if not response.is_success:
            raise _Ended(Verdict.FAILED, f"{route} answered {response.status_code}: {response.text[:200]}")
        return response.json()

    async def _speed(self, *, patient: bool = False) -> float:
        request = {"n_predict": _SAMPLE_TOKENS, "ignore_eos": True, "temperature": 0, "return_tokens": True}
        answer = await self._call("/completion", request | {"prompt": self._prompt}, patient=patient)
        if answer["timings"]["predicted_n"] < 2:
            raise _Ended(Verdict.FAILED, "it generated nothing")
        # Recurrent state can only be extended: a repeated prompt is computed again, or aborts b9222.
        self._prompt += answer["tokens"]
        return float(answer["timings"]["predicted_per_second"])

    async def measure(self, baseline: float) -> None:
        method = self._method
        await self._loaded()
        given = (await self._call("/props"))["default_generation_settings"]["n_ctx"]
        if given < self.trial.context:
            detail = f"asked for {self.trial.context:,}"
            self.trial = replace(self.trial, context=given, verdict=Verdict.CAPPED, detail=detail)
        filler = cycle((await self._call("/tokenize", {"content": _TEXT}))["tokens"])
        self._prompt += islice(filler, method.fill)
        await self._speed()
        speed = median([await self._speed() for _ in range(method.samples)])
        # Other programs can only slow a sample down, so one fast sample after a pause clears the engine.
        for _ in range(method.samples):
            if speed < baseline * method.slow_share:
                await asyncio.sleep(_PAUSE_SECONDS)
                speed = max(speed, await self._speed())
        self.trial = replace(self.trial, tokens_per_second=speed)
        if speed < baseline * method.slow_share:
            raise _Ended(Verdict.SLOW, f"{speed / baseline:.0%} of the baseline")
        if method.fill_context:
            self._prompt += islice(filler, max(0, self.trial.context - len(self._prompt) - _SAMPLE_TOKENS - 4))
            self.trial = replace(self.trial, full_tokens_per_second=await self._speed(patient=True))
        processes = self._processes()
        self._check_memory(processes)
        rows = await asyncio.to_thread(nvidia_smi, "--query-compute-apps=pid,used_memory")
        self.trial = replace(self.trial, vram_bytes=vram_of({process.pid for process in processes}, rows))


def vram_of(pids: set[int], rows: list[list[str]]) -> int:
    return sum(int(row[-1]) << 20 for row in rows if row[0] in map(str, pids) and row[-1].isdecimal())


async def _diagnose(child: Child, log: Path, cause: str) -> tuple[Verdict, str]:
    with suppress(TimeoutError):
        # A dying engine drops its connections before it has an exit status.
        status = await asyncio.wait_for(child.wait(), 1)
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return Verdict.OUT_OF_MEMORY, "the system killed it"
        cause = f"it exited with status {status}"
    lines = [*log.read_text(errors="replace").splitlines(), cause]
    if line := next(filter(_ALLOCATION_FAILED.search, lines), None):
        return Verdict.OUT_OF_MEMORY, line.strip()
    errors = (line.strip() for line in lines[:-1] if re.search(r"\b(error|E)\b", line))
    return Verdict.FAILED, f"{cause}; {next(errors, 'see its log')}"


async def run_trial(method: Method, kv_type: str, context: int, baseline: float, log: Path) -> Trial:
    """`baseline` is the speed to keep, or 0 for the trial that measures it."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    key = secrets.token_hex(16)
    sizes = ("--ctx-size", str(context), "--cache-type-k", kv_type, "--cache-type-v", kv_type)
    command = (*method.command, *sizes, "--host", LOOPBACK, "--port", str(port))
    log.write_text("")
    async with httpx.AsyncClient(
        base_url=f"http://{LOOPBACK}:{port}", headers={"Authorization": f"Bearer {key}"}, timeout=None, trust_env=False
    ) as client:
        logged = ("/bin/sh", "-c", 'exec "$@" >"$0" 2>&1', str(log), *command)
        child = await Child.start(logged, env={**method.environment, "LLAMA_API_KEY": key})
        launch = _Launch(method, Trial(kv_type, context, Verdict.OK), child, client)
        try:
            await race(launch.measure(baseline), launch.watch_memory())
        except (_Ended, httpx.HTTPError, TimeoutError, KeyError, ValueError) as error:
            verdict = error.verdict if isinstance(error, _Ended) else Verdict.FAILED
            detail = f"no answer within {method.timeout:g} s" if isinstance(error, TimeoutError) else str(error)
            if verdict == Verdict.FAILED:
                verdict, detail = await _diagnose(child, log, detail or "it closed the connection")
            return replace(launch.trial, verdict=verdict, detail=detail)
        finally:
            # It has nothing to write, and one that is loading would go on taking memory.
            await child.stop(grace=0)
    return launch.trial
