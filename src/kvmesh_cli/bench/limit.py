"""The limit: engines that are handed the best earlier state off the clock, so that only unseen tokens cost time."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from kvmesh.prefix import Tokens
from kvmesh_cli.bench.client import Messages, Reply
from kvmesh_cli.bench.systems import Bare, BareEngine, Setup
from kvmesh_worker.slot_file.parse import read_tokens


class Limit(Bare):
    name = "the limit"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._snapshots: dict[str, Tokens] = {}
        # What a cache of whole slots would keep.
        self.snapshot_bytes = 0

    async def start(self, ram_cache: int | None = None) -> None:
        await super().start(0)

    def _best(self, prompt: Tokens) -> tuple[int, str]:
        return max(((tokens.shared_with(prompt), file) for file, tokens in self._snapshots.items()), default=(0, ""))

    async def _snapshot(self, engine: BareEngine, slot: int) -> None:
        file = f"limit-{len(self._snapshots)}"
        self.snapshot_bytes += (await engine.slot_action(slot, "save", file))["n_written"]
        with (self.setup.scratch / file).open("rb") as saved:
            self._snapshots[file] = read_tokens(saved.fileno())

    async def _prefill(self, engine: BareEngine, slot: int, tokens: Tokens) -> int:
        body = {"prompt": tokens.ids(), "n_predict": 1, "id_slot": slot}
        return int((await self.setup.client.call(f"{engine.url}/completion", body))["timings"]["prompt_n"])

    async def _hand_over(self, engine: BareEngine, slot: int, prompt: Tokens) -> None:
        length, file = self._best(prompt[:-1])
        await engine.slot_action(slot, *(("restore", file) if length else ("erase",)))
        # State that cannot be rolled back has to be computed up to that point.
        if 0 < length < len(self._snapshots[file] if file else ()):
            await self._prefill(engine, slot, prompt[:length])

    async def ask(self, wave: Sequence[Messages], max_tokens: int) -> list[Reply]:
        slots = [(engine, slot) for slot in range(self.setup.launch.slots) for engine in self.in_service]
        prompts = [Tokens.of(await self.engines[0].tokens(messages)) for messages in wave]
        common = prompts[0][: min(map(prompts[0].shared_with, prompts))]
        seconds, computed = 0.0, 0
        # A new prefix that the requests share is computed once, on the clock.
        if len(wave) > 1 and len(common) > self._best(common)[0]:
            await self._hand_over(*slots[0], common)
            started = time.perf_counter()
            computed = await self._prefill(*slots[0], common)
            seconds = time.perf_counter() - started
            await self._snapshot(*slots[0])
        places = slots[: len(wave)]
        for place, prompt in zip(places, prompts, strict=True):
            await self._hand_over(*place, prompt)
        chat, pairs = self.setup.client.chat, zip(places, wave, strict=True)
        replies = await asyncio.gather(
            *(chat(at.url, messages, max_tokens, id_slot=slot) for (at, slot), messages in pairs)
        )
        for place in places:
            await self._snapshot(*place)
        first = replies[0]
        replies[0] = replace(first, computed=first.computed + computed, compute_seconds=first.compute_seconds + seconds)
        return [replace(reply, sent=reply.sent - seconds) for reply in replies]
