"""For an engine whose slot folder is out of reach: whole slots, in a fixed set of files that only it can read."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import structlog

from kvmesh.prefix import Name, Tokens, rewinds
from kvmesh.tasks import in_thread
from kvmesh_worker.archive import Archive, Lull
from kvmesh_worker.engine import Engine, EngineFacts, StateRefused
from kvmesh_worker.meter import Meter
from kvmesh_worker.slots import Held, Slot

log = structlog.get_logger()

FILES = 16


class _Snapshot(msgspec.Struct):
    namespace: Name
    # The prompt. The reply that follows it in the file is only counted.
    tokens: bytes
    length: int
    boundary: int
    used: float

    def usable(self, namespace: Name, wanted: Tokens) -> int:
        shared = Tokens(self.tokens).shared_with(wanted) if namespace == self.namespace else 0
        return shared if rewinds(namespace) or shared == self.length else 0


class _Index(msgspec.Struct):
    engine_namespace: Name
    files: dict[int, _Snapshot]


class Snapshots(Archive):
    def __init__(self, archive: Archive, facts: EngineFacts) -> None:
        super().__init__(archive.store, archive.staging, archive.owners)
        self._path = archive.store.folder.parent / "snapshots.index"
        self._index = _Index(facts.namespace, {})
        self._in_use: set[int] = set()
        with suppress(OSError, msgspec.DecodeError):
            index = msgspec.msgpack.decode(self._path.read_bytes(), type=_Index)
            self._index = index if index.engine_namespace == facts.namespace else self._index
        with suppress(OSError):
            self._write(msgspec.msgpack.encode(self._index))

    def _write(self, data: bytes) -> None:
        self._path.touch(mode=0o600)
        self._path.write_bytes(data)

    async def _record(self) -> None:
        async with self._cutting:
            await self.owners.keep()
            await in_thread(self._write, msgspec.msgpack.encode(self._index))

    def _file(self, number: int) -> Path:
        return Path(f"{self.staging.prefix}snapshot-{number}.bin")

    def longest(self, namespace: Name, tokens: Tokens) -> int:
        return max((each.usable(namespace, tokens) for each in self._index.files.values()), default=0)

    async def purge(self, doomed: Callable[[Name], bool]) -> tuple[int, list[str]]:
        numbers = [number for number, snapshot in self._index.files.items() if doomed(snapshot.namespace)]
        for number in numbers:
            del self._index.files[number]
        await self._record()
        size, remains = await super().purge(doomed)
        return size, [*remains, *(f"{self._file(number)} in the server's slot folder" for number in numbers)]

    def _number_for(self, held: Held) -> int | None:
        """The file of the conversation's previous turn, else an unused one, else the least recently used."""
        files = self._index.files

        def worth(number: int) -> float:
            if not (old := files.get(number)):
                return 0
            return -old.length if 0 < old.boundary <= old.usable(held.namespace, held.tokens) else old.used

        return min(set(range(FILES)) - self._in_use, key=worth, default=None)

    async def _save(self, engine: Engine, slot: Slot, meter: Meter, lull: Lull, anchor: bool) -> None:
        held, files = slot.held, self._index.files
        if (held.unknown or held.boundary) and not rewinds(held.namespace):
            # Nothing tells whether the next prompt repeats the reply, so it starts from the snapshot before that.
            slot.held = Held()
            return
        if not held.unsaved and self.longest(held.namespace, held.tokens) == len(held.tokens):
            return
        if not (held.storable and held.length) or (number := self._number_for(held)) is None:
            return
        self._in_use.add(number)
        try:
            # The file is written in place, so it is off the record until it is whole.
            files.pop(number, None)
            await self._record()
            seconds = await engine.save(slot.id, self._file(number))
            meter.saved(held.length, held.length * meter.rates.token_bytes + meter.rates.fixed_bytes, seconds)
            boundary = 0 if anchor else held.boundary or len(held.tokens)
            files[number] = _Snapshot(held.namespace, held.tokens.packed, held.length, boundary, time.time())
            slot.held = replace(held, saved=held.length)
            await self._record()
        finally:
            self._in_use.discard(number)

    async def restore(self, engine: Engine, slot: Slot, meter: Meter, namespace: Name, wanted: Tokens) -> bool:
        files, rates, have = self._index.files, meter.rates, slot.held.usable(namespace, wanted)
        won = {
            number: rates.worth(have, each.usable(namespace, wanted)) - rates.restoring(each.length)
            for number, each in files.items()
            if number not in self._in_use
        }
        if max(won.values(), default=0) <= 0:
            return False
        snapshot = files[number := max(won, key=won.__getitem__)]
        self._in_use.add(number)
        slot.held, length, tokens = Held(), snapshot.length, Tokens(snapshot.tokens)
        try:
            meter.load.add(rates.weight(length), await engine.restore(slot.id, self._file(number)))
        except StateRefused as error:
            log.warning("could not restore a slot", slot=slot.id, reason=str(error))
            files.pop(number, None)
            return False
        finally:
            self._in_use.discard(number)
        snapshot.used, floor = time.time(), 0 if rewinds(namespace) else length
        slot.held = Held(namespace, tokens, length - len(tokens), len(tokens), saved=length, storable=True, floor=floor)
        return True
