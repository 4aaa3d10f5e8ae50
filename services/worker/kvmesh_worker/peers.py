"""The other workers, as sources of state and as heirs to it. No fault here fails a request."""

import asyncio
import time
from collections import Counter
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import grpc
import structlog

from kvmesh import rpc
from kvmesh.prefix import CHUNK_TOKENS, FAMILY_BYTES, Name, Tokens, chunk_names, digest, rewinds
from kvmesh.tasks import Background
from kvmesh.trust import Trust
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.indexer_pb2 import Holdings, Member
from kvmesh.v1.worker_pb2_grpc import WorkerStub
from kvmesh_worker import decisions, transfer
from kvmesh_worker.decisions import Offer
from kvmesh_worker.meter import Meter
from kvmesh_worker.publisher import Publisher
from kvmesh_worker.slot_file.sketch import agree
from kvmesh_worker.store.chunk import DamagedChunk, Kind
from kvmesh_worker.store.store import ChunkStore
from kvmesh_worker.tally import Tally

if TYPE_CHECKING:
    from kvmesh.v1.worker_pb2_grpc import WorkerAsyncStub

log = structlog.get_logger()

_MOST_ASKED = 8
_RECALL_SECONDS = 5
_FAULTS = (grpc.aio.AioRpcError, DamagedChunk, transfer.TooSlow, OSError)


def _reason(error: Exception) -> str:
    return str(error.details()) if isinstance(error, grpc.aio.AioRpcError) else str(error) or "slower than computing"


class Peers:
    def __init__(self, member: Member, trust: Trust, store: ChunkStore, publisher: Publisher, tally: Tally) -> None:
        self._member = member
        self._trust = trust
        self._store = store
        self._publisher = publisher
        self._tally = tally
        self._channels: dict[str, tuple[str, grpc.aio.Channel]] = {}
        self._fetching: WeakValueDictionary[Name, asyncio.Lock] = WeakValueDictionary()
        self._background = Background()
        # Of this worker's engine.
        self.sketch = b""

    def _stub(self, peer: Member) -> WorkerAsyncStub:
        address, channel = self._channels.get(peer.id, ("", None))
        if not channel or address != peer.address:
            if channel:
                self._background.spawn(channel.close(None))
            channel = rpc.open_channel(peer.address, self._trust)
            self._channels[peer.id] = peer.address, channel
        return WorkerStub(channel)

    async def close(self) -> None:
        await self._background.cancel()
        for _, channel in self._channels.values():
            await channel.close(None)

    async def _ask(self, peers: Sequence[Member], prefix: pb.Prefix, timeout: float) -> list[pb.OfferResponse]:
        """A peer that does not answer, or whose engine computes other rows, offers nothing."""
        request, metadata = pb.OfferRequest(prefix=prefix), rpc.call_metadata(self._trust)

        async def ask(peer: Member) -> pb.OfferResponse:
            try:
                answer = await self._stub(peer).Offer(request, metadata=metadata, timeout=timeout)
            except grpc.aio.AioRpcError:
                return pb.OfferResponse()
            return answer if agree(self.sketch, answer.sketch) else pb.OfferResponse()

        return await asyncio.gather(*map(ask, peers))

    async def offers(
        self, namespace: Name, wanted: Tokens, have: int, meter: Meter, tried: Container[object], *, expected: bool
    ) -> list[tuple[Offer, Member]]:
        """What peers hold of the tokens beyond `have` tokens. In the same step the index learns that we compute it.

        With `expected` there are peers, even if the last heartbeat came before they started.
        """
        if not ((expected or self._publisher.peers) and self._publisher.reachable) or have >= len(wanted):
            return []
        timeout = min(1.0, 0.25 + meter.rates.worth(have, len(wanted)))
        claim = self._background.spawn(self._claim(b"".join(chunk_names(namespace, wanted))))
        done, _ = await asyncio.wait([claim], timeout=timeout)
        holdings = claim.result() if done else {}
        # The index knows whole chunks only, so whoever has as many as we do may have more of the next one.
        reach = {id: max(held.stored, held.resident, held.computing) for id, held in holdings.items()}
        peers = [peer for peer in self._publisher.peers if peer.id not in tried]
        peers = [peer for peer in peers if reach.get(peer.id, 0) >= have - have % CHUNK_TOKENS]
        peers = sorted(peers, key=lambda peer: -reach.get(peer.id, 0))[:_MOST_ASKED]
        answers = await self._ask(peers, pb.Prefix(namespace=namespace, tokens=wanted.packed), timeout)
        offers = []
        for peer, answer in zip(peers, answers, strict=True):
            meter.hear(answer.depth_costs)
            offers.append((Offer(answer.stored_tokens, peer=peer.id, fork=answer.fork_tokens), peer))
            # Only a peer that claimed the prompt before us is waited for, or two could wait for each other.
            if not answer.computing or holdings.get(peer.id, Holdings()).computing > have:
                offers.append((Offer(answer.shareable_tokens, answer.share_seconds, answer.computing, peer.id), peer))
        return offers

    async def recall(self, request: pb.RecallRequest) -> list[pb.Recollection]:
        async def ask(peer: Member) -> pb.Recollection:
            try:
                metadata = rpc.call_metadata(self._trust)
                return await self._stub(peer).Recall(request, metadata=metadata, timeout=_RECALL_SECONDS)
            except grpc.aio.AioRpcError:
                return pb.Recollection()

        if not self._publisher.peers and self._publisher.reachable:
            # One may have started since the last heartbeat.
            await self._claim(b"")
        return await asyncio.gather(*map(ask, self._publisher.peers))

    async def _claim(self, names: bytes) -> dict[str, Holdings]:
        try:
            response = await self._publisher.publish(lookup=names)
        except grpc.aio.AioRpcError:
            return {}
        return {candidate.worker.id: candidate.tokens for candidate in response.candidates}

    async def obtain(
        self, peer: Member, offer: Offer, namespace: Name, wanted: Tokens, have: int, meter: Meter
    ) -> None:
        if offer.seconds:
            request = pb.ShareRequest(prefix=pb.Prefix(namespace=namespace, tokens=wanted.packed))
            timeout = decisions.patience(offer, have, meter.rates)
            try:
                shared = await self._stub(peer).Share(request, metadata=rpc.call_metadata(self._trust), timeout=timeout)
                meter.hear(shared.depth_costs)
            except grpc.aio.AioRpcError as error:
                log.info("stopped waiting for a peer", peer=peer.id, reason=_reason(error))
        budget = meter.rates.worth(have, offer.tokens) + 0.25
        await self.fetch(peer, namespace, wanted, meter, tokens=offer.tokens, budget_seconds=budget)

    async def fetch(
        self,
        peer: Member,
        namespace: Name,
        wanted: Tokens,
        meter: Meter,
        *,
        tokens: int,
        budget_seconds: float,
        idle_seconds: float = 0,
    ) -> None:
        """Fetches what the peer has stored of `wanted`, which should be its first `tokens`."""
        # Requests that lack the same tokens take turns, so that their common chunks travel once.
        lacking = wanted[: min(tokens, self._store.match(namespace, wanted).length + CHUNK_TOKENS)]
        turn = self._fetching.setdefault(digest(namespace, lacking.packed), asyncio.Lock())
        with suppress(TimeoutError):
            async with asyncio.timeout(budget_seconds):
                await turn.acquire()
            try:
                if (missing := tokens - self._store.match(namespace, wanted).length) > 0:
                    await self._download(peer, namespace, wanted, meter, missing, budget_seconds, idle_seconds)
            finally:
                turn.release()

    async def _download(
        self, peer: Member, namespace: Name, wanted: Tokens, meter: Meter, tokens: int, budget: float, idle: float
    ) -> None:
        request, started = transfer.fetch_request(self._store, namespace, wanted), time.monotonic()
        call = self._stub(peer).FetchChunks(request, metadata=rpc.call_metadata(self._trust), timeout=budget)
        download = transfer.Download(call, tokens * meter.rates.token_bytes + meter.rates.fixed_bytes, budget)
        too_slow = False
        try:
            await download.into(self._store, namespace, idle)
            log.info("fetched", peer=peer.id, bytes=download.received, seconds=round(time.monotonic() - started, 4))
        except _FAULTS as error:
            too_slow = isinstance(error, transfer.TooSlow)
            log.info("gave up a transfer", peer=peer.id, reason=_reason(error))
        finally:
            call.cancel()
        self._tally.fetched_bytes.inc(download.received)
        meter.transfer(peer.id, download.received, time.monotonic() - started, too_slow=too_slow)

    async def hand_over(self, namespace: Name) -> None:
        """Has peers adopt the stored prefixes, the most valuable first, until cancelled."""
        tree, now = self._store.tree, time.time()
        leaves = [tree.chunks[name] for name in tree.leaves]
        # Of every tenant; without a checkpoint, rows that cannot be cut are of no use.
        leaves = [leaf for leaf in leaves if leaf.namespace[:FAMILY_BYTES] == namespace[:FAMILY_BYTES]]
        leaves = [leaf for leaf in leaves if rewinds(namespace) or leaf.kind != Kind.ROWS]
        idle = {leaf: max(0.001, now - tree.used[leaf.name]) for leaf in leaves}
        heirs, given = list(self._publisher.peers), Counter[str]()
        for leaf in sorted(leaves, key=lambda leaf: -leaf.end * decisions.return_chance(idle[leaf])):
            tokens = tree.tokens_to(leaf.name)
            prefix = pb.Prefix(namespace=leaf.namespace, tokens=tokens.packed)
            answers = await self._ask(heirs, prefix, timeout=2)
            holds = {peer.id: answer.stored_tokens for peer, answer in zip(heirs, answers, strict=True)}
            request = pb.AdoptRequest(source=self._member, prefix=prefix, idle_seconds=idle[leaf], sketch=self.sketch)
            # A peer that has most of it already gets it; otherwise they take turns.
            for peer in sorted(heirs, key=lambda peer: (-(4 * holds[peer.id] // (len(tokens) or 1)), given[peer.id])):
                try:
                    response = await self._stub(peer).Adopt(request, metadata=rpc.call_metadata(self._trust))
                except grpc.aio.AioRpcError:
                    heirs.remove(peer)
                    continue
                given[peer.id] += response.stored_tokens - holds[peer.id]
                if response.stored_tokens >= len(tokens):
                    break
            if not heirs:
                break
        log.info("handed over", tokens=dict(given))
