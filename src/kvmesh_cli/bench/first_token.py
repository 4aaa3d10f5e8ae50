"""One engine with and without kvmesh: time to first token cold, in a slot and from the store, and streaming."""

import asyncio
import time
from pathlib import Path

import psutil

from kvmesh_cli.bench.client import Messages, Prose, Reply, tokens_a_second
from kvmesh_cli.bench.disk import warm_free_memory
from kvmesh_cli.bench.report import Row, Samples, progress
from kvmesh_cli.bench.systems import AttachedMesh, Bare, Mesh, Setup, System

TURN_TOKENS = 32
REPLY_TOKENS = 32
_STREAM_TOKENS = 256
_ONE_OFF_TOKENS = 256
_LONG_TOKENS, _LONG_RUNS = 4096, 3


def _peak_memory(pid: int) -> int:
    """Only Linux keeps the peak."""
    status = Path(f"/proc/{pid}/status")
    lines = status.read_text().splitlines() if status.exists() else []
    peaks = (int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))
    return next(peaks, psutil.Process(pid).memory_info().rss)


class FirstToken:
    def __init__(self, setup: Setup, prose: Prose, runs: int, *, attached: bool) -> None:
        self.mesh, self.bare = (AttachedMesh if attached else Mesh)(setup), Bare(setup)
        self._setup, self._prose, self._runs = setup, prose, runs
        self._samples = Samples()
        self._token_seconds = 0.0

    def _in_turn(self, run: int) -> list[System]:
        return [self.mesh, self.bare] if run % 2 else [self.bare, self.mesh]

    async def _timed(self, measure: str, system: System, messages: Messages) -> Reply:
        (reply,) = await system.ask([messages], REPLY_TOKENS)
        self._samples.add(measure, "ms", system.name, 1000 * reply.first_token_seconds)
        await self.mesh.settle()
        return reply

    async def run(self, tokens: int) -> list[Row]:
        progress("Timing one-off prompts and streams")
        for run in range(self._runs):
            prompt, again = ([self._prose.message("user", _ONE_OFF_TOKENS)] for _ in range(2))
            for system in self._in_turn(run):
                reply = await self._timed(f"first token, one-off prompt of {_ONE_OFF_TOKENS}", system, prompt)
                self._token_seconds = reply.compute_seconds / reply.computed
            for system in self._in_turn(run):
                await system.ask([[self._prose.message("user", _ONE_OFF_TOKENS)]], REPLY_TOKENS)
                await self._timed("first token, one-off prompt right after another", system, again)
            for count in sorted({1, self._setup.launch.slots}):
                await self._stream(run, count)

        if self._setup.launch.slots > 1:
            await self._beside_a_long_prompt(min(tokens, _LONG_TOKENS))

        progress(f"Computing {tokens:,} tokens on each side")
        opening = self._prose.message("user", tokens)
        chats = {system: [opening] for system in self._in_turn(0)}
        for run in range(self._runs + 1):
            question = self._prose.message("user", TURN_TOKENS)
            for system in self._in_turn(run):
                reply = await self._timed(f"first token, {'in its slot' if run else 'cold'}", system, chats[system])
                chats[system] += [reply.as_message(), question]
        await self._restarts(chats)
        return self._samples.rows()

    async def _beside_a_long_prompt(self, tokens: int) -> None:
        progress("Timing a short prompt beside a long one")
        for run in range(min(self._runs, _LONG_RUNS)):
            long, short = ([self._prose.message("user", length)] for length in (tokens, _ONE_OFF_TOKENS))
            # When the long one has had about the time for an eighth, a quarter or three eighths of it.
            pause = (run + 1) / 8 * tokens * self._token_seconds
            for system in self._in_turn(run):
                running = asyncio.ensure_future(system.ask([long], 1))
                await asyncio.sleep(pause)
                replies = *await system.ask([short], 1), *await running
                for case, reply in zip(("beside a long prompt", "of that long prompt"), replies, strict=True):
                    self._samples.add(f"first token, {case}", "ms", system.name, 1000 * reply.first_token_seconds)
                await self.mesh.settle()

    async def _stream(self, run: int, count: int) -> None:
        prompts = [[self._prose.message("user", 16)] for _ in range(count)]
        for system in self._in_turn(run):
            chat = self._setup.client.chat
            replies = await asyncio.gather(
                *(chat(system.url, each, _STREAM_TOKENS, ignore_eos=True) for each in prompts)
            )
            self._samples.add(f"streaming, {count} at once", "tokens/s", system.name, tokens_a_second(replies))
            await self.mesh.settle()

    async def _restarts(self, chats: dict[System, Messages]) -> None:
        progress("Restarting")
        mesh, engine, measure = self.mesh, self.bare.engines[0], "first token, after a restart"
        await self.bare.stop()
        await self.bare.start()
        await self._setup.client.chat(engine.url, [self._prose.message("user", 16)], 1, id_slot=0)
        reply = await self._setup.client.chat(engine.url, chats[self.bare], 1, id_slot=0)
        self._samples.add(measure, "ms", self.bare.name, 1000 * reply.first_token_seconds)
        size = (await engine.slot_action(0, "save", "state"))["n_written"]
        restore = f"state of {size / 1e6:,.0f} MB into a slot; for llama-server, its restore and one cp"
        for _ in range(self._runs):
            await mesh.stop()
            await mesh.start()
            await asyncio.sleep(1 + size / 1e9)
            reply = await self._timed(measure, mesh, chats[mesh])
            chats[mesh] += [reply.as_message(), self._prose.message("user", TURN_TOKENS)]
            self._samples.add(restore, "ms", mesh.name, 1000 * (await mesh.last_phases()).get("restore", 0))
            self._samples.add(
                "worker's peak memory", "MB", mesh.name, _peak_memory((await mesh.workers())[0]["pid"]) / 1e6
            )

            source, copy = self._setup.scratch / "state", self._setup.scratch / "copy"
            warm_free_memory(copy.parent, size)
            started = time.perf_counter()
            await (await asyncio.create_subprocess_exec("cp", source, copy)).wait()
            await engine.slot_action(0, "restore", copy.name)
            self._samples.add(restore, "ms", self.bare.name, 1000 * (time.perf_counter() - started))
            copy.unlink()
