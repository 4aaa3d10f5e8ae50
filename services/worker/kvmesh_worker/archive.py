"""Moves state between an engine's slots and the saved files and chunk store. No fault here fails a request."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog

from kvmesh.prefix import Name, Tokens, rewinds
from kvmesh.tasks import Background, in_thread, race, uninterrupted
from kvmesh_worker import decisions
from kvmesh_worker.engine import Engine, EngineDown, EngineFacts, SlotTaken, StateRefused
from kvmesh_worker.meter import Meter
from kvmesh_worker.owners import Owners
from kvmesh_worker.slot_file import parse
from kvmesh_worker.slot_file.frame import Frame
from kvmesh_worker.slot_file.layout import Layout, SlotFile, UnknownLayout
from kvmesh_worker.slots import Held, Slot
from kvmesh_worker.staging import Saved, StagedFile, Staging
from kvmesh_worker.store.chunk import DamagedChunk
from kvmesh_worker.store.store import ChunkStore
from kvmesh_worker.store.tree import Match

log = structlog.get_logger()

_FUSE_SECONDS = 300
_FAULTS = (StateRefused, UnknownLayout, OSError)

# Returns at a good moment for work in the background.
Lull = Callable[[], Coroutine[None, None, None]]


def _read(path: Path, layout: Layout, held: Held) -> SlotFile:
    """Raises unless every byte parses and the file agrees with what was last run in the slot."""
    with path.open("rb", buffering=0) as file:
        if layout.opaque:
            tokens = parse.read_tokens(file.fileno()) if held.unknown else held.tokens
            parsed = parse.parse_opaque(file.fileno(), layout, tokens)
        else:
            parsed = parse.parse(file.fileno())
    if parsed.layout != layout or parsed.tokens.shared_with(held.tokens) < len(held.tokens):
        raise StateRefused("the slot does not hold the prompt that was last run in it")
    # Of the engine's own checkpoints, the one to keep is the last that the next turn is sure to extend.
    earlier = [state for state in parsed.states[:-1] if 0 < state.position <= max(held.boundary, held.mark)]
    return replace(parsed, states=(*earlier[-1:], *parsed.states[-1:]))


async def _until_due(lull: Lull, flush: asyncio.Event, latest: float) -> None:
    await race(lull(), flush.wait(), asyncio.sleep(latest - time.monotonic()))


class _Fuse:
    """Stops an action for a while once the engine has died in it twice running, so that requests get through."""

    def __init__(self) -> None:
        # Many calls can fail in one death, so engines are counted.
        self._dead: list[EngineFacts] = []
        self._last_death = 0.0

    @property
    def blown(self) -> bool:
        return len(self._dead) >= 2 and time.monotonic() < self._last_death + _FUSE_SECONDS

    async def watch(self, engine: Engine, action: Awaitable[float]) -> float:
        try:
            seconds = await action
        except EngineDown:
            if not any(facts is engine.facts for facts in self._dead):
                self._dead, self._last_death = [*self._dead[-1:], engine.facts], time.monotonic()
            raise
        self._dead = []
        return seconds


class Archive:
    """The caller of `save` and `restore` holds the slot's lock."""

    def __init__(self, store: ChunkStore, staging: Staging, owners: Owners | None = None) -> None:
        self.store = store
        self.staging = staging
        self.owners = owners or Owners(store.folder, store.tree.namespaces)
        self._cuts = Background()
        self._cutting = asyncio.Lock()
        self._next_flush = asyncio.Event()
        self._expected: dict[Slot, tuple[Match, asyncio.Task[Path]]] = {}
        self._saving, self._restoring = _Fuse(), _Fuse()

    def longest(self, namespace: Name, tokens: Tokens) -> int:
        staged = (length for _, length in self.staging.holding(namespace, tokens))
        return max([self.store.match(namespace, tokens).length, *staged])

    async def flush(self) -> None:
        """Returns when all that has been saved so far is in the store."""
        self._next_flush.set()
        self._next_flush = asyncio.Event()
        await self._cuts.join()

    async def purge(self, doomed: Callable[[Name], bool]) -> tuple[int, list[str]]:
        """Removes those namespaces. Returns the bytes that left the store, and in words what could not be removed."""
        await self.flush()
        await self.staging.purge(doomed)
        return await self.store.purge(doomed), []

    async def prepare(self) -> None:
        """Allocates a file for the sequence that was used last, so that the first restore is as quick as later ones."""
        tree = self.store.tree
        if newest := max(tree.leaves, key=tree.used.__getitem__, default=None):
            match = tree.match(tree.chunks[newest].namespace, tree.tokens_to(newest))
            with suppress(OSError):
                await self.staging.make_spare(sum(chunk.file_bytes for chunk in tree.files_of(match)))

    async def save(self, engine: Engine, slot: Slot, meter: Meter, lull: Lull, *, anchor: bool) -> None:
        held = slot.held
        try:
            await self._save(engine, slot, meter, lull, anchor)
        except SlotTaken as error:
            # The state stays ours, since its next turn may find it in the server's own cache.
            log.info("could not save a slot", slot=slot.id, reason=str(error))
        except _FAULTS as error:
            log.warning("could not save a slot", slot=slot.id, reason=str(error))
            # If we cannot learn what it holds, and the engine cannot go back in it, a checkpoint is the safer start.
            unusable = held.unknown and not (rewinds(held.namespace) or held.mark)
            slot.held = Held() if unusable else replace(held, storable=False)

    async def _save(self, engine: Engine, slot: Slot, meter: Meter, lull: Lull, anchor: bool) -> None:
        """Reveals all of the slot's tokens. Cutting the file into chunks goes on in the background."""
        held, layout = slot.held, engine.facts.layout
        if not (layout and held.storable and held.length):
            return
        if self._saving.blown:
            raise StateRefused("saving has crashed the engine")
        async with AsyncExitStack() as stack:
            file = await stack.enter_async_context(self.staging.blank(meter.file_bytes(held.length), recycle=False))
            seconds = await self._saving.watch(engine, engine.save(slot.id, file.path))
            parsed = await in_thread(_read, file.path, layout, held)
            length, prompt_end = len(parsed.tokens), min(held.prompt_end, len(parsed.tokens))
            stops = tuple(state.position for state in parsed.states)
            self.staging.mark_saved(file, Saved(held.namespace, parsed.tokens, prompt_end, stops))
            meter.saved(length, file.size, seconds)
            slot.held = replace(held, tokens=parsed.tokens, unknown=0, prompt_end=prompt_end, saved=length)
            latest = time.monotonic() + decisions.cut_delay(held, seconds)
            due = partial(_until_due, lull, self._next_flush, latest)
            self._cuts.spawn(self._cut(slot.held, file, parsed, anchor, due, stack.pop_all()))

    async def _cut(
        self, held: Held, file: StagedFile, parsed: SlotFile, anchor: bool, due: Lull, in_use: AsyncExitStack
    ) -> None:
        async with in_use, self._cutting:
            await due()
            try:
                await self.owners.keep()
                await self.store.cut(held.namespace, file.path, parsed, held.prompt_end, anchor=anchor)
            except _FAULTS as error:
                log.warning("could not store a saved slot", reason=str(error))

    @asynccontextmanager
    async def expecting(
        self, engine: Engine, slot: Slot, meter: Meter, namespace: Name, wanted: Tokens
    ) -> AsyncIterator[None]:
        """Within the block, the file that `restore` is likely to load is being assembled already."""
        async with AsyncExitStack() as stack:
            if isinstance(source := self._best_source(meter, slot.held, namespace, wanted), Match):
                stack.enter_context(self.store.pinned(source.last.name))
                assembly = self._assembled(engine, meter, source, wanted[: source.length])
                self._expected[slot] = source, asyncio.create_task(stack.enter_async_context(assembly))
            try:
                yield
            finally:
                if expected := self._expected.pop(slot, None):
                    expected[1].cancel()
                    await uninterrupted(asyncio.gather(expected[1], return_exceptions=True))

    async def restore(self, engine: Engine, slot: Slot, meter: Meter, namespace: Name, wanted: Tokens) -> bool:
        """Loads the best saved prefix, if that beats computing on from what the slot holds."""
        while not self._restoring.blown and (source := self._best_source(meter, slot.held, namespace, wanted)):
            try:
                if isinstance(source, Match):
                    await self._restore_chunks(engine, slot, meter, source, wanted[: source.length])
                else:
                    await self._restore_file(engine, slot, meter, source, wanted)
                return True
            except DamagedChunk:
                continue
            except _FAULTS as error:
                log.warning("could not restore a slot", slot=slot.id, reason=str(error))
                if isinstance(source, Match):
                    break
                source.saved = None
        return False

    def _best_source(self, meter: Meter, held: Held, namespace: Name, wanted: Tokens) -> Match | StagedFile | None:
        rates, match, have = meter.rates, self.store.match(namespace, wanted), held.usable(namespace, wanted)
        options: list[tuple[Match | StagedFile, int, float]] = [(match, match.length, rates.restoring(match.length))]
        for file, length in self.staging.holding(namespace, wanted):
            options.append(
                (file, length, rates.weight(len(file.saved.tokens if file.saved else ())) * meter.load.seconds)
            )
        won = [rates.worth(have, length) - seconds for _, length, seconds in options]
        return options[won.index(max(won))][0] if max(won) > 0 else None

    @asynccontextmanager
    async def _assembled(self, engine: Engine, meter: Meter, match: Match, tokens: Tokens) -> AsyncIterator[Path]:
        layout = engine.facts.layout
        assert layout, "only an engine with a layout has chunks in its namespace"
        frame = Frame(layout, tokens, match.checkpoint.payload_bytes if match.checkpoint else 0)
        with self.store.pinned(match.last.name):
            async with self.staging.blank(frame.size, recycle=True) as file:
                started = time.perf_counter()
                await self.store.assemble(match, layout, frame, file.path)
                meter.assemble.add(meter.rates.weight(len(tokens)), time.perf_counter() - started)
                yield file.path

    async def _restore_chunks(self, engine: Engine, slot: Slot, meter: Meter, match: Match, tokens: Tokens) -> None:
        async with AsyncExitStack() as stack:
            if slot in self._expected and self._expected[slot][0] == match:
                path = await self._expected.pop(slot)[1]
            else:
                path = await stack.enter_async_context(self._assembled(engine, meter, match, tokens))
            await self._load(engine, slot, meter, path, Saved(match.last.namespace, tokens, len(tokens)), len(tokens))

    async def _restore_file(self, engine: Engine, slot: Slot, meter: Meter, file: StagedFile, wanted: Tokens) -> None:
        saved = file.saved
        async with self.staging.use(file):
            # A file that is cut short would abort the engine.
            if not saved or file.path.stat().st_size != file.size:
                raise StateRefused("the saved file has changed")
            self.store.touch(self.store.match(saved.namespace, saved.tokens))
            await self._load(engine, slot, meter, file.path, saved, saved.usable(wanted))

    async def _load(self, engine: Engine, slot: Slot, meter: Meter, path: Path, saved: Saved, usable: int) -> None:
        slot.held, length = Held(), len(saved.tokens)
        meter.load.add(meter.rates.weight(length), await self._restoring.watch(engine, engine.restore(slot.id, path)))
        floor = 0 if rewinds(saved.namespace) else usable
        # The engine's own checkpoints come back with a file that it wrote.
        mark = floor if floor < length else 0
        slot.held = Held(saved.namespace, saved.tokens, 0, length, saved=length, storable=True, mark=mark, floor=floor)
