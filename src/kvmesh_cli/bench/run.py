"""Sets a benchmark up in a temporary folder, runs it, and takes it down."""

import shutil
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import aiohttp

from kvmesh.errors import SetupError
from kvmesh.folders import scratch_folder
from kvmesh.prefix import Tokens
from kvmesh_cli.bench import disk, transfer, workloads
from kvmesh_cli.bench.client import Prose, connect
from kvmesh_cli.bench.features import Features
from kvmesh_cli.bench.first_token import FirstToken
from kvmesh_cli.bench.limit import Limit
from kvmesh_cli.bench.peers import Endpoint, Hearth, SglangRouter
from kvmesh_cli.bench.report import Row, Samples
from kvmesh_cli.bench.systems import Bare, BareEngine, Mesh, Setup, System
from kvmesh_worker.llama.flags import Launch
from kvmesh_worker.slot_file.layout import UnknownLayout
from kvmesh_worker.slot_file.parse import parse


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
    # Of a state: for each token, and what does not grow with them.
    row_bytes: int
    fixed_bytes: int
    # A prompt of the benchmark's length.
    prompt: Tokens


@asynccontextmanager
async def _set_up(bench: Bench) -> AsyncIterator[tuple[Setup, _Calibration]]:
    async with AsyncExitStack() as stack:
        # /tmp is often in memory, where a store would be quicker than a real one.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvmesh-bench-", dir="/var/tmp")))
        client, scratch = await stack.enter_async_context(connect()), stack.enter_context(scratch_folder())
        setup = Setup(client, bench.launch, bench.redis_server, folder, scratch, bench.engines)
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
    with (setup.scratch / "sample").open("rb") as file:
        try:
            row_bytes = parse(file.fileno()).layout.token_bytes
        except UnknownLayout:
            row_bytes = saved["n_written"] // saved["n_saved"]
    fixed_bytes = saved["n_written"] - saved["n_saved"] * row_bytes
    return _Calibration(len(sample["content"]) / len(tokens), row_bytes, fixed_bytes, Tokens.of(tokens[: bench.tokens]))


@asynccontextmanager
async def _running(*systems: System) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        for system in systems:
            stack.push_async_callback(system.stop)
            await system.start()
        yield


async def first_token(bench: Bench, *, attached: bool) -> list[Row]:
    async with _set_up(bench) as (setup, found):
        comparison = FirstToken(setup, Prose(bench.seed + 1, found.characters_a_token), bench.runs, attached=attached)
        async with _running(comparison.mesh, comparison.bare):
            return await comparison.run(bench.tokens)


def _mix_steps(system: System, mix: workloads.Mix, found: _Calibration, on_disk: Samples) -> Iterator[workloads.Step]:
    async def note_stored(measure: str) -> None:
        on_disk.add(measure, "MB", system.name, disk.stored_bytes(system.folder) / 1e6)
        if isinstance(system, Limit):
            on_disk.add(measure, "MB", "a snapshot a turn", system.snapshot_bytes / 1e6)

    yield system.start
    yield from mix.agents()
    yield system.settle
    yield partial(note_stored, "stored after the agents' workloads")
    yield from mix.new_prompts()
    yield from mix.disturbed(system, found.row_bytes, found.fixed_bytes)
    yield system.stop
    yield partial(note_stored, "stored")


async def _in_turn(steps: Mapping[System, Iterator[workloads.Step]], on_disk: Samples) -> None:
    """Has each of the systems take a step before any takes the next."""
    written = Counter[str]()
    async with AsyncExitStack() as stack:
        for system in steps:
            stack.push_async_callback(system.stop)
        for alike in zip(*steps.values(), strict=True):
            for system, step in zip(steps, alike, strict=True):
                before = disk.written_bytes()
                await step()
                written[system.name] += disk.written_bytes() - before
    for name, size in written.items():
        on_disk.add("written", "MB", name, size / 1e6)


async def mix(
    bench: Bench, turns: int, sglang_router: Path | None, hearth: Path | None, *, interleave: bool
) -> list[Row]:
    shape = workloads.Shape(bench.tokens, bench.engines * bench.launch.slots, turns, pauses=interleave)
    replies, on_disk = workloads.Replies(), Samples()
    async with _set_up(bench) as (common, found):
        for run in range(bench.runs):
            setup = replace(common, folder=common.folder / str(run))
            setup.folder.mkdir()
            systems: list[System] = [mesh := Mesh(setup), Limit(setup), Bare(setup)]
            systems += [SglangRouter(setup, sglang_router)] if sglang_router else []
            systems += [Hearth(setup, hearth)] if hearth else []
            steps = {}
            # So that a machine which speeds up or slows down favours none.
            for system in reversed(systems) if run % 2 else systems:
                prose = Prose(bench.seed + 1 + run, found.characters_a_token)
                steps[system] = _mix_steps(system, workloads.Mix(system, prose, shape, replies), found, on_disk)
            for group in [steps] if interleave else ({system: own} for system, own in steps.items()):
                await _in_turn(group, on_disk)
                # The limit's snapshots would leave the next system less memory.
                for file in setup.scratch.iterdir():
                    file.unlink()
            on_disk.add("stored", "MB", "its unique rows", disk.unique_row_bytes(mesh.folder, found.row_bytes) / 1e6)
            shutil.rmtree(setup.folder)
    return [*replies.rows(), *on_disk.rows()]


async def endpoint(
    url: str, key: str | None, model: str | None, shape: workloads.Shape, runs: int, seed: int
) -> list[Row]:
    """The part of the mix that needs no control over the server."""
    replies = workloads.Replies()
    async with connect(key) as client:
        try:
            model = model or (await client.call(f"{url}/v1/models"))["data"][0]["id"]
        except (aiohttp.ClientError, ValueError, LookupError, TypeError) as error:
            raise SetupError(f"{url}/v1/models names no model: {error}") from None
        for run in range(runs):
            part = workloads.Mix(Endpoint(client, url, model), Prose(seed + 1 + run), shape, replies)
            for step in chain(part.agents(), part.new_prompts()):
                await step()
    return replies.rows()


async def features(bench: Bench) -> list[Row]:
    async with _set_up(bench) as (setup, found), _running(mesh := Mesh(setup)):
        return await Features(mesh, Prose(bench.seed + 1, found.characters_a_token), bench.runs).run(bench.tokens)


async def moving(bench: Bench) -> list[Row]:
    async with _set_up(bench) as (setup, found), _running(mesh := Mesh(setup)):
        return await transfer.measure(mesh, Prose(bench.seed + 1), found.prompt, bench.runs)
