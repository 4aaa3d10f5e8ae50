"""Sets a benchmark up in a temporary folder, runs it, and takes it down."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from kvmesh.folders import scratch_folder
from kvmesh.prefix import Tokens
from kvmesh_cli.bench import transfer, workloads
from kvmesh_cli.bench.client import Client, Prose
from kvmesh_cli.bench.first_token import FirstToken
from kvmesh_cli.bench.limit import Limit
from kvmesh_cli.bench.report import Row
from kvmesh_cli.bench.systems import Bare, BareEngine, Hearth, Mesh, Setup, SglangRouter, System
from kvmesh_worker.llama.flags import Launch


@dataclass(frozen=True)
class Bench:
    launch: Launch
    redis_server: Path
    engines: int
    tokens: int
    runs: int
    seed: int


@dataclass(frozen=True)
class _Calibration:
    characters_a_token: float
    token_bytes: int
    # A prompt of the benchmark's length.
    prompt: Tokens


@asynccontextmanager
async def _set_up(bench: Bench) -> AsyncIterator[tuple[Setup, _Calibration]]:
    async with AsyncExitStack() as stack:
        # /tmp is often in memory, where a store would be quicker than a real one.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvmesh-bench-", dir="/var/tmp")))
        # b9222 closes a connection after a stream without saying so.
        connector = aiohttp.TCPConnector(force_close=True)
        session = await stack.enter_async_context(
            aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        )
        scratch = stack.enter_context(scratch_folder())
        setup = Setup(Client(session), bench.launch, bench.redis_server, folder, scratch, bench.engines)
        yield setup, await _calibrate(setup, bench)


async def _calibrate(setup: Setup, bench: Bench) -> _Calibration:
    engine, prose = BareEngine(setup), Prose(bench.seed)
    try:
        await engine.run(slots=1)
        sample = prose.message("user", 2 * bench.tokens + 4000)
        tokens = await engine.tokens([sample])
        await setup.client.chat(engine.url, [prose.message("user", 64)], 1)
        saved = await engine.slot_action(0, "save", "sample")
    finally:
        await engine.stop()
    token_bytes = saved["n_written"] // saved["n_saved"]
    return _Calibration(len(sample["content"]) / len(tokens), token_bytes, Tokens.of(tokens[: bench.tokens]))


@asynccontextmanager
async def _running(*systems: System) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        for system in systems:
            stack.push_async_callback(system.stop)
            await system.start()
        yield


async def first_token(bench: Bench) -> list[Row]:
    async with _set_up(bench) as (setup, found):
        comparison = FirstToken(setup, Prose(bench.seed + 1, found.characters_a_token), bench.runs)
        async with _running(comparison.mesh, comparison.bare):
            return await comparison.run(bench.tokens)


async def mix(bench: Bench, sglang_router: Path | None, hearth: Path | None) -> list[Row]:
    async with _set_up(bench) as (setup, found):
        systems: list[System] = [Mesh(setup), Limit(setup), Bare(setup)]
        systems += [SglangRouter(setup, sglang_router)] if sglang_router else []
        systems += [Hearth(setup, hearth)] if hearth else []
        results = {}
        for system in systems:
            async with _running(system):
                prose = Prose(bench.seed + 1, found.characters_a_token)
                results[system.name] = await workloads.run_mix(system, prose, bench.tokens, found.token_bytes)
        return workloads.compare(results)


async def moving(bench: Bench) -> list[Row]:
    async with _set_up(bench) as (setup, found), _running(mesh := Mesh(setup)):
        return await transfer.measure(mesh, Prose(bench.seed + 1), found.prompt, bench.runs)
