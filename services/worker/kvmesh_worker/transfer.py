"""Chunk files on the wire. They travel as they are, and the receiver verifies each one's checksum."""

import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from functools import partial

from kvmesh.prefix import CHUNK_TOKENS, Name, Tokens
from kvmesh.tasks import in_thread
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker.store import files
from kvmesh_worker.store.chunk import Chunk, DamagedChunk, Kind
from kvmesh_worker.store.store import ChunkStore

_PART_BYTES = 1 << 20


class TooSlow(Exception):
    pass


def fetch_request(store: ChunkStore, namespace: Name, tokens: Tokens) -> pb.FetchChunksRequest:
    match = store.tree.rows(namespace, tokens)
    whole = match.length // CHUNK_TOKENS
    return pb.FetchChunksRequest(
        prefix=pb.Prefix(namespace=namespace, tokens=tokens.packed),
        skip_chunks=whole,
        skip_names=[chunk.name for chunk in store.tree.files_of(match) if chunk.start >= whole * CHUNK_TOKENS],
    )


async def send(
    store: ChunkStore, request: pb.FetchChunksRequest, write: Callable[[pb.ChunkPart], Awaitable[None]]
) -> None:
    match = store.match(request.prefix.namespace, Tokens(request.prefix.tokens))
    if not match.pieces:
        return
    # A checkpoint depends on our files for its own chunk, even if the caller has those rows in others.
    skipped = min(request.skip_chunks * CHUNK_TOKENS, match.checkpoint.start if match.checkpoint else match.length)
    with store.pinned(match.last.name):
        for chunk in store.tree.files_of(match):
            if chunk.kind == Kind.ROWS and (chunk.start < skipped or chunk.name in request.skip_names):
                continue
            parts = files.read_file(store.folder, chunk, _PART_BYTES)
            try:
                while data := await in_thread(next, parts, b""):
                    await write(pb.ChunkPart(data=data))
            except DamagedChunk as damage:
                await store.drop(damage)
                return
    store.mark_copied(match)


class Download:
    """Stores the chunks of one stream. Those that arrived whole are kept even if it fails."""

    def __init__(self, parts: AsyncIterable[pb.ChunkPart], expected_bytes: int, budget_seconds: float) -> None:
        self.received = 0
        self._parts = self._watch(parts, expected_bytes, budget_seconds)

    async def _watch(self, parts: AsyncIterable[pb.ChunkPart], expected: int, budget: float) -> AsyncIterator[bytes]:
        deadline, since, before = time.monotonic() + budget, 0.0, 0
        async for part in parts:
            data, now = part.data, time.monotonic()
            self.received += len(data)
            # The wait for the first part is not the link's rate.
            since, before = since or now, before or self.received
            # Once the rate has had time to show, give up if the rest would not arrive in time.
            if now - since > budget / 4:
                rate = (self.received - before) / (now - since)
                if expected - self.received > rate * (deadline - now):
                    raise TooSlow
            yield data

    async def into(self, store: ChunkStore, namespace: Name, idle_seconds: float) -> None:
        async for first in self._parts:
            chunk = Chunk.from_header(first)
            if chunk.namespace != namespace:
                raise DamagedChunk("another namespace")
            parts = self._file(chunk, first)
            if not await store.add(chunk, partial(self._fill, parts), idle_seconds=idle_seconds):
                return
            # A chunk that the store already had is still in the stream.
            async for _ in parts:
                pass

    async def _file(self, chunk: Chunk, data: bytes) -> AsyncIterator[bytes]:
        left = chunk.file_bytes
        while data:
            yield data
            if (left := left - len(data)) <= 0:
                return
            data = await anext(self._parts, b"")
        raise DamagedChunk("the stream ended inside a chunk")

    @staticmethod
    async def _fill(parts: AsyncIterator[bytes], writer: files.ChunkWriter) -> None:
        async for data in parts:
            await in_thread(writer.write, data)
