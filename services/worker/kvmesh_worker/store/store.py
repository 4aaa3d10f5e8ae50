"""A worker's chunk store: the tree and the files kept in step, within a quota.

The tree is only touched on the event loop, and files only in threads.
"""

import asyncio
import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import structlog

from kvmesh.prefix import Name, Tokens
from kvmesh.tasks import Notifier, in_thread, uninterrupted
from kvmesh_worker.slot_file.frame import Frame
from kvmesh_worker.slot_file.layout import Layout, SlotFile
from kvmesh_worker.store import files, splice
from kvmesh_worker.store.chunk import FORMAT, Chunk, DamagedChunk, Kind
from kvmesh_worker.store.tree import ChunkTree, Match

log = structlog.get_logger()

# Of the free disk, for all the stores on a machine, unless a quota is given.
DISK_SHARE = 0.25
# Reading and checking run side by side, but a file takes one write at a time.
_MOST_THREADS, _BYTES_A_THREAD = 4, 8 << 20


class ChunkStore:
    def __init__(self, data_dir: Path, changed: Notifier, *, quota: int | None, neighbours: int = 1) -> None:
        """Reads every chunk's header, so call it in a thread. Without a quota it takes a share of the free disk."""
        self.folder = data_dir / f"chunks-v{FORMAT}"
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self.tree = ChunkTree()
        self.whole_chunks = 0
        # Whole chunks that came (True) or went (False) since the publisher last took them.
        self.journal: dict[Name, bool] = {}
        self._changed = changed
        self._pins: Counter[Name] = Counter()
        # Those that may still commit.
        self._writers: set[files.ChunkWriter] = set()
        self._reserved_bytes = 0
        self._load()
        free = shutil.disk_usage(self.folder).free
        self.quota = int((free + self.used_bytes) * DISK_SHARE / neighbours) if quota is None else quota
        files.remove(self.folder, self._gone(self.tree.evict(self.quota, (), time.time())))

    @property
    def used_bytes(self) -> int:
        return self.tree.disk_bytes + self._reserved_bytes

    def _load(self) -> None:
        waiting: defaultdict[Name, list[tuple[Chunk, float]]] = defaultdict(list)
        for chunk, used in files.scan(self.folder):
            waiting[chunk.dependency].append((chunk, used))
        present = [name for name, found in waiting.items() if any(chunk.namespace == name for chunk, _ in found)]
        for name in present:
            for chunk, used in waiting[name]:
                if self.tree.accepts(chunk):
                    self._enter(chunk, used)
                    present.append(chunk.name)
        found = [chunk for group in waiting.values() for chunk, _ in group]
        files.remove(self.folder, [chunk for chunk in found if chunk.name not in self.tree.chunks])

    def _enter(self, chunk: Chunk, used: float) -> None:
        self.tree.add(chunk, used)
        if chunk.whole:
            self.whole_chunks += 1
            self.journal[chunk.name] = True

    def _gone(self, chunks: list[Chunk]) -> list[Chunk]:
        self.whole_chunks -= sum(chunk.whole for chunk in chunks)
        self.journal.update((chunk.name, False) for chunk in chunks if chunk.whole)
        return chunks

    def _forget(self, name: Name) -> list[Chunk]:
        return self._gone(self.tree.remove(name))

    async def _delete(self, chunks: list[Chunk]) -> None:
        self._changed.notify()
        if chunks:
            await in_thread(files.remove, self.folder, chunks)

    @contextmanager
    def pinned(self, name: Name) -> Iterator[None]:
        """Keeps a chunk, and so all that it depends on, from being evicted."""
        self._pins[name] += 1
        try:
            yield
        finally:
            self._pins -= Counter([name])

    def match(self, namespace: Name, tokens: Tokens) -> Match:
        return self.tree.match(namespace, tokens)

    def touch(self, match: Match) -> None:
        if match.pieces and (name := match.last.name) in self.tree.used:
            self.tree.order.touch(name, time.time())
            with suppress(OSError):
                os.utime(files.chunk_path(self.folder, name))

    def mark_copied(self, match: Match) -> None:
        if match.last.name in self.tree.chunks:
            self.tree.mark_copied(match)

    async def drop(self, damage: DamagedChunk) -> int:
        """Returns the number of chunks that went."""
        chunks = self._forget(damage.name)
        log.warning("dropped a damaged chunk", chunk=damage.name.hex(), reason=str(damage), chunks=len(chunks))
        await self._delete(chunks)
        return len(chunks)

    async def purge(self, doomed: Callable[[Name], bool]) -> int:
        """Removes all chunks of the doomed namespaces, even those being read or written. Returns the bytes freed."""
        for writer in [writer for writer in self._writers if doomed(writer.chunk.namespace)]:
            self._writers.remove(writer)
            writer.discard()
        roots = [root for namespace in self.tree.namespaces if doomed(namespace) for root in self.tree.roots(namespace)]
        chunks = [chunk for root in roots for chunk in self._forget(root)]
        await self._delete(chunks)
        return sum(chunk.disk_bytes for chunk in chunks)

    async def add(
        self, chunk: Chunk, fill: Callable[[files.ChunkWriter], Awaitable[None]], *, idle_seconds: float = 0
    ) -> bool:
        """Has `fill` write the chunk's file, and says whether the chunk is now stored.

        Only chunks that have been idle for longer than `idle_seconds` make room for it.
        """
        if not self.tree.accepts(chunk):
            return chunk.name in self.tree.chunks
        size, now = chunk.disk_bytes, time.time()
        # When other programs have filled the disk, the store keeps its size and goes on replacing the old.
        limit = min(self.quota, self.used_bytes + shutil.disk_usage(self.folder).free)
        if size > limit:
            return False
        with self.pinned(chunk.dependency):
            evicted = self._gone(self.tree.evict(limit - size - self._reserved_bytes, self._pins, now, idle_seconds))
            if self.used_bytes + size > limit:
                await self._delete(evicted)
                return False
            self._reserved_bytes += size
            self._writers.add(writer := files.ChunkWriter(self.folder, chunk))
            try:
                await self._delete(evicted)
                with writer.drafting():
                    await fill(writer)
                    # Meanwhile another writer may have added it, or its dependency may have turned out damaged.
                    if writer in self._writers and self.tree.accepts(chunk):
                        writer.commit()
                        self._enter(chunk, now - idle_seconds)
            finally:
                self._reserved_bytes -= size
                self._writers.discard(writer)
        if chunk.name not in self.tree.chunks:
            return False
        replaced = [name for name in self.tree.replaced_by(chunk) if name not in self._pins]
        with self.pinned(chunk.name):
            await self._delete([gone for name in replaced for gone in self._forget(name)])
        return chunk.name in self.tree.chunks

    async def cut(
        self, namespace: Name, source: Path, file: SlotFile, prompt_end: int, *, anchor: bool = False
    ) -> None:
        """Stores the rows and checkpoints of a slot file that are not here yet, as far as the quota allows."""

        async def fill(writer: files.ChunkWriter) -> None:
            await in_thread(splice.cut, source, file, writer)

        for chunk in self.tree.plan(namespace, file.tokens, prompt_end, file.layout.token_bytes):
            if not await self.add(chunk, fill):
                return
        for state in file.states:
            kind, tokens = Kind.ANCHOR if anchor else Kind.CHECKPOINT, file.tokens[: state.position]
            if checkpoint := self.tree.plan_checkpoint(namespace, tokens, prompt_end, state.payload_bytes, kind):
                await self.add(checkpoint, fill)

    async def assemble(self, match: Match, layout: Layout, frame: Frame, target: Path) -> None:
        """Raises DamagedChunk after dropping that chunk, so that a new match is shorter."""
        assembly = splice.Assembly(self.folder, match, layout, frame, target)
        count = min(_MOST_THREADS, os.cpu_count() or 1, 1 + frame.size // _BYTES_A_THREAD)
        threads = asyncio.gather(*(asyncio.to_thread(assembly.run) for _ in range(count)), return_exceptions=True)
        try:
            await asyncio.shield(threads)
        finally:
            assembly.stop()
            errors = await uninterrupted(threads)
        for error in filter(None, errors):
            if isinstance(error, DamagedChunk):
                await self.drop(error)
            raise error
        self.touch(match)
