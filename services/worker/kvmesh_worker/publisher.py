"""Keeps the worker's lease, and the index's picture of its chunks, up to date."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

import grpc
import structlog

from kvmesh import rpc
from kvmesh.prefix import Name
from kvmesh.tasks import Notifier
from kvmesh.trust import Trust
from kvmesh.v1 import indexer_pb2 as pb
from kvmesh.v1.indexer_pb2_grpc import IndexerStub
from kvmesh_worker.store.store import ChunkStore

log = structlog.get_logger()

_LEASE_MS = 10_000
_HEARTBEAT_SECONDS = 1
# Changes gather for this long, which also keeps the work away from a request's first token.
_GATHER_SECONDS = 0.05
_BATCH_NAMES = 20_000

InSlots = Callable[[], tuple[set[Name], set[Name]]]


def _changes(before: set[Name], after: set[Name]) -> pb.NameChanges:
    return pb.NameChanges(added=b"".join(after - before), removed=b"".join(before - after))


class Publisher:
    def __init__(
        self, member: pb.Member, indexer: grpc.aio.Channel, trust: Trust, store: ChunkStore, in_slots: InSlots
    ) -> None:
        """`in_slots` gives the names of the resident chunks, and of those being computed."""
        # The other workers, as last heard of.
        self.peers: list[pb.Member] = []
        self.reachable = True
        self._member = member
        self._indexer = IndexerStub(indexer)
        self._trust = trust
        self._store = store
        self._in_slots = in_slots
        self._resident: set[Name] = set()
        self._computing: set[Name] = set()
        self._in_step = False
        self._publishing = asyncio.Lock()

    async def publish(self, *, lookup: bytes = b"", everything: bool = False) -> pb.PublishResponse:
        """Sends what has changed, or everything if the index has lost track. Raises AioRpcError."""
        async with self._publishing:
            self._in_step &= not everything
            while True:
                reset = not self._in_step
                response = await self._send(lookup)
                if not self._store.journal and (self._in_step or reset):
                    return response

    async def _send(self, lookup: bytes) -> pb.PublishResponse:
        store, reset = self._store, not self._in_step
        if reset:
            store.journal = {name: True for name, chunk in store.tree.chunks.items() if chunk.whole}
            self._resident, self._computing = set(), set()
        batch = {name: store.journal.pop(name) for name in list(islice(store.journal, _BATCH_NAMES))}
        resident, computing = self._in_slots()
        request = pb.PublishRequest(
            worker=self._member,
            lease_ms=_LEASE_MS,
            reset=reset,
            stored=pb.NameChanges(
                added=b"".join(name for name, came in batch.items() if came),
                removed=b"".join(name for name, came in batch.items() if not came),
            ),
            resident=_changes(self._resident, resident),
            computing=_changes(self._computing, computing),
            lookup=lookup,
        )
        expected = pb.Holdings(stored=store.whole_chunks, resident=len(resident), computing=len(computing))
        unfinished = bool(store.journal)
        # If the call fails or is cancelled, we cannot know what the index has.
        self._resident, self._computing, self._in_step = resident, computing, False
        response = await self._indexer.Publish(request, metadata=rpc.call_metadata(self._trust), timeout=5)
        self._in_step = unfinished or response.chunks == expected
        self.peers = list(response.peers)
        return response

    async def run(self, changed: Notifier) -> None:
        failures = 0
        while True:
            seen = changed.changes
            try:
                await self.publish()
            except grpc.aio.AioRpcError as error:
                self.reachable, failures = False, failures + 1
                # Not at once: at a common start the indexer is often a moment behind.
                if failures % 240 == 8:
                    log.warning("cannot publish to the indexer", reason=error.details())
                await asyncio.sleep(0.25)
                continue
            self.reachable, failures = True, 0
            if self.peers:
                await changed.wait(_HEARTBEAT_SECONDS, since=seen)
            # A worker without peers is not looked up, so its changes can wait.
            await asyncio.sleep(_GATHER_SECONDS if self.peers else _HEARTBEAT_SECONDS)

    async def withdraw(self) -> None:
        with suppress(grpc.aio.AioRpcError):
            request = pb.WithdrawRequest(worker=self._member)
            await self._indexer.Withdraw(request, metadata=rpc.call_metadata(self._trust), timeout=1)
