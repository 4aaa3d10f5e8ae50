"""Moves state between an engine's slots and the worker's saved files and chunk store. No fault here fails a request."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import structlog

from kvmesh.prefix import Name, Tokens
from kvmesh.tasks import Background, in_thread
from kvmesh_worker import slot_file
from kvmesh_worker.engine import Engine, EngineDown, StateRefused
from kvmesh_worker.meter import Meter
from kvmesh_worker.slots import Held, Slot
from kvmesh_worker.staging import StagedFile, Staging
from kvmesh_worker.store.chunk import DamagedChunk
from kvmesh_worker.store.store import ChunkStore
from kvmesh_worker.store.tree import Match

log = structlog.get_logger()

_FUSE_SECONDS = 300
_FAULTS = (StateRefused, slot_file.UnknownLayout, OSError)


def _parse(path: Path) -> slot_file.SlotFile:
    with path.open("rb", buffering=0) as file:
        return slot_file.parse(file.fileno())


class _Fuse:
    """Stops an action for a while once the engine has died in it twice running, so that requests get through."""

    def __init__(self) -> None:
        self._deaths = 0
        self._last_death = 0.0

    @property
    def blown(self) -> bool:
        return self._deaths >= 2 and time.monotonic() < self._last_death + _FUSE_SECONDS

    async def watch(self, action: Awaitable[float]) -> float:
        try:
            seconds = await action
        except EngineDown:
            self._deaths, self._last_death = self._deaths + 1, time.monotonic()
            raise
        self._deaths = 0
        return seconds


class Archive:
    """The caller of `save` and `restore` holds the slot's lock."""

    def __init__(self, store: ChunkStore, staging: Staging) -> None:
        self.store = store
        self.staging = staging
        self._cuts = Background()
        self._cutting = asyncio.Lock()
        self._saving, self._restoring = _Fuse(), _Fuse()

    def longest(self, namespace: Name, tokens: Tokens) -> int:
        hot = (shared for _, shared in self.staging.holding(namespace, tokens))
        return max([self.store.match(namespace, tokens).length, *hot])

    async def flush(self) -> None:
        """Returns when all that has been saved so far is in the store."""
        await self._cuts.join()

    async def save(self, engine: Engine, slot: Slot, meter: Meter) -> None:
        """Reveals all of the slot's tokens. Cutting the file into chunks goes on in the background."""
        held, layout = slot.held, engine.facts.layout
        if not (layout and held.storable and held.length):
            return
        try:
            if self._saving.blown:
                raise StateRefused("saving has crashed the engine")
            async with AsyncExitStack() as stack:
                blank = self.staging.blank(slot_file.file_size(layout, held.length), recycle=False)
                file = await stack.enter_async_context(blank)
                meter.save.add(held.length, await self._saving.watch(engine.save(slot.id, file.path)))
                parsed = await in_thread(_parse, file.path)
                if parsed.layout != layout or parsed.tokens.shared_with(held.tokens) < len(held.tokens):
                    raise StateRefused("the slot does not hold the prompt that was last run in it")
                prompt_end = min(held.prompt_end, len(parsed.tokens))
                self.staging.mark_saved(file, held.namespace, parsed.tokens, prompt_end)
                slot.held = replace(
                    held, tokens=parsed.tokens, unknown=0, prompt_end=prompt_end, saved=len(parsed.tokens)
                )
                self._cuts.spawn(self._cut(slot.held, file, parsed, stack.pop_all()))
        except _FAULTS as error:
            log.warning("could not save a slot", slot=slot.id, reason=str(error))
            slot.held = replace(held, storable=False)

    async def _cut(self, held: Held, file: StagedFile, parsed: slot_file.SlotFile, in_use: AsyncExitStack) -> None:
        async with in_use, self._cutting:
            try:
                await self.store.cut(held.namespace, file.path, parsed, held.prompt_end)
            except _FAULTS as error:
                log.warning("could not store a saved slot", reason=str(error))

    async def restore(
        self, engine: Engine, slot: Slot, meter: Meter, namespace: Name, prompt: Tokens, have: int
    ) -> bool:
        """Loads the best saved prefix of the prompt, if that beats computing on from `have` tokens."""
        while not self._restoring.blown and (source := self._best_source(meter, namespace, prompt, have)):
            try:
                if isinstance(source, Match):
                    await self._restore_chunks(engine, slot, meter, source, prompt)
                else:
                    await self._restore_file(engine, slot, meter, source)
                return True
            except DamagedChunk:
                continue
            except _FAULTS as error:
                log.warning("could not restore a slot", slot=slot.id, reason=str(error))
                if isinstance(source, Match):
                    break
                source.tokens, have = Tokens(), slot.held.usable(namespace, prompt)
        return False

    def _best_source(self, meter: Meter, namespace: Name, prompt: Tokens, have: int) -> Match | StagedFile | None:
        rates, match = meter.rates, self.store.match(namespace, prompt)
        options: list[tuple[Match | StagedFile, int, float]] = [
            (file, shared, len(file.tokens) * meter.load.seconds)
            for file, shared in self.staging.holding(namespace, prompt)
        ]
        options.append((match, match.length, match.length * rates.restore))
        # The engine always computes the prompt's last token.
        won = [rates.worth(have, min(length, len(prompt) - 1)) - seconds for _, length, seconds in options]
        return options[won.index(max(won))][0] if max(won) > 0 else None

    async def _restore_chunks(self, engine: Engine, slot: Slot, meter: Meter, match: Match, prompt: Tokens) -> None:
        layout, last = engine.facts.layout, match.pieces[-1].chunk
        assert layout, "only an engine with a layout has chunks in its namespace"
        with self.store.pinned(last.name):
            async with self.staging.blank(slot_file.file_size(layout, match.length), recycle=True) as file:
                started = time.perf_counter()
                await self.store.assemble(match, layout, prompt, file.path)
                meter.assemble.add(match.length, time.perf_counter() - started)
                await self._load(engine, slot, meter, file.path, last.namespace, prompt[: match.length])

    async def _restore_file(self, engine: Engine, slot: Slot, meter: Meter, file: StagedFile) -> None:
        async with self.staging.use(file):
            # A file that is cut short would abort the engine.
            if file.path.stat().st_size != file.size:
                raise StateRefused("the saved file has changed")
            self.store.touch(self.store.match(file.namespace, file.tokens))
            await self._load(engine, slot, meter, file.path, file.namespace, file.tokens)

    async def _load(
        self, engine: Engine, slot: Slot, meter: Meter, path: Path, namespace: Name, tokens: Tokens
    ) -> None:
        slot.held = Held()
        meter.load.add(len(tokens), await self._restoring.watch(engine.restore(slot.id, path)))
        slot.held = Held(namespace, tokens, prompt_end=len(tokens), saved=len(tokens), storable=True)
