"""The Worker gRPC service: messages in, calls on the worker, messages out."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
import structlog

from kvmesh import rpc
from kvmesh.errors import ApiError
from kvmesh.prefix import FAMILY_BYTES, Tokens
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1 import worker_pb2_grpc
from kvmesh.v1.indexer_pb2 import Metrics, ScrapeRequest
from kvmesh_worker import transfer
from kvmesh_worker.decisions import Offer
from kvmesh_worker.engine import EngineDown, Request
from kvmesh_worker.generation import Generation
from kvmesh_worker.outbox import Outbox
from kvmesh_worker.slot_cache import SlotCache
from kvmesh_worker.slot_file.sketch import agree
from kvmesh_worker.slot_queue import TurnedAway
from kvmesh_worker.slots import Slot
from kvmesh_worker.worker import Worker

log = structlog.get_logger()

_STATUS_GATHER_SECONDS = 0.02
_QUERIES = ("/tokenize", "/detokenize", "/apply-template", "/props")


def _refusal(error: ApiError) -> pb.Refusal:
    return pb.Refusal(status=error.status, body=error.body())


class WorkerService(worker_pb2_grpc.WorkerServicer):
    """Streams are written with `context.write`, which the generated types do not know of.

    Unlike a generator, such a handler sees a cancellation at once.
    """

    def __init__(self, worker: Worker, *, queue_limit: int, queue_seconds: float) -> None:
        self._worker = worker
        self._archive = worker.archive
        self._queue_limit = queue_limit
        self._queue_seconds = queue_seconds
        self._requests: Counter[bytes] = Counter()

    @asynccontextmanager
    async def _running(self, context: rpc.Context) -> AsyncIterator[SlotCache]:
        """Ends the call as UNAVAILABLE if the engine is down, or goes down within it."""
        rpc.adopt_request_id(context)
        try:
            cache = await self._worker.running()
        except ApiError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, error.message)
        try:
            if not cache:
                raise EngineDown("the engine is not running")
            yield cache
        except EngineDown as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    async def Watch(self, request: pb.WatchRequest, context: rpc.Context) -> None:  # type: ignore[override]
        worker = self._worker
        while True:
            seen = worker.changed.changes
            await context.write(worker.status())
            # While requests run, the estimates change with time alone.
            await worker.changed.wait(0.5 if worker.requests else None, since=seen)
            await asyncio.sleep(_STATUS_GATHER_SECONDS)

    async def Render(self, request: pb.RenderRequest, context: rpc.Context) -> pb.RenderResponse:
        try:
            async with self._running(context) as cache:
                prompt = await cache.engine.render(Request.of(request))
        except ApiError as error:
            return pb.RenderResponse(refusal=_refusal(error))
        return pb.RenderResponse(rendering=pb.Rendering(tokens=prompt.tokens.packed, media=prompt.media))

    async def Query(self, request: pb.QueryRequest, context: rpc.Context) -> pb.QueryResponse:
        if request.path not in _QUERIES:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the path must be one of {', '.join(_QUERIES)}")
        try:
            async with self._running(context) as cache:
                return pb.QueryResponse(body=await cache.engine.query(request.path, request.body))
        except ApiError as error:
            return pb.QueryResponse(refusal=_refusal(error))

    async def Generate(self, request: pb.GenerateRequest, context: rpc.Context) -> None:  # type: ignore[override]
        rpc.adopt_request_id(context)
        outbox = Outbox()
        # The work has a task of its own, which cleans up at its own pace when the call is cancelled.
        serving = self._worker.requests.spawn(self._serve(request, outbox))
        serving.add_done_callback(lambda _: outbox.close())
        self._requests[request.tenant] += 1
        serving.add_done_callback(lambda _: self._requests.subtract([request.tenant]))
        try:
            await outbox.deliver(context.write)
        finally:
            serving.cancel()
        if serving.cancelled():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is shutting down")
        if failure := serving.result():
            await context.abort(grpc.StatusCode.UNAVAILABLE, failure)

    async def _serve(self, message: pb.GenerateRequest, outbox: Outbox) -> str:
        """Returns why the engine failed, if it did."""
        worker, cache = self._worker, None

        def tell(event: pb.GenerateEvent) -> None:
            event.status.CopyFrom(worker.status())
            outbox.put(event)

        try:
            if not (cache := await worker.running()):
                raise TurnedAway
            self._admit(cache, message)
            request = Request.of(message)
            generation = Generation(cache, worker.peers, message, request, outbox.put_body, tell, self._queue_seconds)
            outcome = await worker.misses.watch(cache, generation)
        except TurnedAway as refusal:
            worker.tally.count("busy")
            tell(pb.GenerateEvent(busy=pb.Busy(wait_seconds=cache.wait_seconds() if cache else 0, full=refusal.full)))
        except ApiError as error:
            worker.tally.count("refused")
            log.info("refused", status=error.status)
            tell(pb.GenerateEvent(refusal=_refusal(error)))
        except EngineDown as error:
            worker.tally.count("failed")
            return str(error)
        except asyncio.CancelledError:
            worker.tally.count("cancelled")
            log.info("cancelled")
            raise
        else:
            tell(pb.GenerateEvent(outcome=outcome))
            worker.tally.count("served", outcome)
            log.info(
                "served",
                worker=worker.member.id,
                source=outcome.source,
                prompt_tokens=outcome.prompt_tokens,
                reused_tokens=outcome.reused_tokens,
                seconds={phase: round(seconds, 4) for phase, seconds in outcome.seconds.items()},
            )
        return ""

    def _admit(self, cache: SlotCache, message: pb.GenerateRequest) -> None:
        # This request is already counted.
        if self._requests[message.tenant] > len(cache.slots) + self._queue_limit:
            raise TurnedAway(full=True)
        if (
            message.HasField("max_wait_seconds")
            and not cache.queue.free
            and cache.wait_seconds() > message.max_wait_seconds
        ):
            raise TurnedAway

    async def _slot(self, cache: SlotCache, number: int, context: rpc.Context) -> Slot:
        if number >= len(cache.slots):
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the engine has {len(cache.slots)} slots")
        if not cache.engine.facts.layout:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this engine's state cannot be stored")
        return cache.slots[number]

    async def SaveSlot(self, request: pb.SaveSlotRequest, context: rpc.Context) -> pb.SaveSlotResponse:
        async with self._running(context) as cache:
            await cache.save(slot := await self._slot(cache, request.slot, context))
        held = slot.held
        await self._archive.flush()
        return pb.SaveSlotResponse(stored_tokens=self._archive.store.match(held.namespace, held.tokens).length)

    async def RestoreSlot(self, request: pb.RestoreSlotRequest, context: rpc.Context) -> pb.RestoreSlotResponse:
        async with self._running(context) as cache:
            slot = await self._slot(cache, request.slot, context)
            return pb.RestoreSlotResponse(restored_tokens=await cache.load(slot, Tokens(request.tokens)))

    async def WriteMetadata(self, request: pb.WriteMetadataRequest, context: rpc.Context) -> pb.WriteMetadataResponse:
        rpc.adopt_request_id(context)
        try:
            response = await self._worker.publisher.publish(everything=True)
        except grpc.aio.AioRpcError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"the indexer: {error.details()}")
        return pb.WriteMetadataResponse(chunks=response.chunks.stored)

    def _stored(self, prefix: pb.Prefix) -> int:
        return self._archive.store.match(prefix.namespace, Tokens(prefix.tokens)).length

    def _best_share(self, prefix: pb.Prefix) -> tuple[Offer, Slot | None]:
        """The most that a slot, or a saved file that is still being cut, adds to the store."""
        cache, tokens = self._worker.cache, Tokens(prefix.tokens)
        saved = self._archive.longest(prefix.namespace, tokens)
        offers: list[tuple[Offer, Slot | None]] = [(Offer(saved, seconds=0.01), None)]
        offers += cache.offers(prefix.namespace, tokens) if cache else []
        return max(offers, key=lambda pair: (pair[0].tokens, pair[1] is None, -pair[0].seconds))

    def _depth_costs(self) -> list[float]:
        return self._worker.cache.meter.depth_costs if self._worker.cache else []

    async def Offer(self, request: pb.OfferRequest, context: rpc.Context) -> pb.OfferResponse:
        offer, _ = self._best_share(request.prefix)
        return pb.OfferResponse(
            stored_tokens=self._stored(request.prefix),
            shareable_tokens=offer.tokens,
            share_seconds=offer.seconds,
            computing=offer.computing,
            fork_tokens=self._archive.store.tree.fork(request.prefix.namespace, Tokens(request.prefix.tokens)),
            sketch=self._worker.peers.sketch,
            depth_costs=self._depth_costs(),
        )

    async def Share(self, request: pb.ShareRequest, context: rpc.Context) -> pb.ShareResponse:
        rpc.adopt_request_id(context)
        offer, slot = self._best_share(request.prefix)
        if slot and self._worker.cache:
            await self._worker.cache.share(
                slot, request.prefix.namespace, Tokens(request.prefix.tokens)[: offer.tokens]
            )
        await self._archive.flush()
        return pb.ShareResponse(depth_costs=self._depth_costs())

    async def FetchChunks(self, request: pb.FetchChunksRequest, context: rpc.Context) -> None:  # type: ignore[override]
        rpc.adopt_request_id(context)
        await transfer.send(self._archive.store, request, context.write)

    async def Adopt(self, request: pb.AdoptRequest, context: rpc.Context) -> pb.AdoptResponse:
        worker, cache, prefix = self._worker, self._worker.cache, request.prefix
        alike = cache and prefix.namespace[:FAMILY_BYTES] == cache.engine.facts.namespace[:FAMILY_BYTES]
        if not (cache and alike and worker.state == pb.STATE_READY and agree(worker.peers.sketch, request.sketch)):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this worker cannot use that state")
        tokens = Tokens(prefix.tokens)
        await worker.peers.fetch(
            request.source,
            prefix.namespace,
            tokens,
            cache.meter,
            tokens=len(tokens),
            budget_seconds=3600,
            idle_seconds=request.idle_seconds,
        )
        worker.misses.adopt(prefix.namespace, tokens)
        return pb.AdoptResponse(stored_tokens=self._stored(prefix))

    async def Explain(self, request: pb.ExplainRequest, context: rpc.Context) -> pb.ExplainResponse:
        found = [await self._worker.misses.explain(key) for key in request.keys]
        return pb.ExplainResponse(explanations=filter(None, found))

    async def Recall(self, request: pb.RecallRequest, context: rpc.Context) -> pb.Recollection:
        cache = self._worker.cache
        return await self._worker.misses.recall(cache.engine if cache else None, request)

    async def Scrape(self, request: ScrapeRequest, context: rpc.Context) -> Metrics:
        return self._worker.tally.packed(self._worker.status())

    async def Drain(self, request: pb.DrainRequest, context: rpc.Context) -> pb.Status:
        rpc.adopt_request_id(context)
        await self._worker.drain()
        return self._worker.status()

    async def Resume(self, request: pb.ResumeRequest, context: rpc.Context) -> pb.Status:
        if self._worker.stopping:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the worker is shutting down")
        self._worker.resume()
        return self._worker.status()
