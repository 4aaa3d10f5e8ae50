"""One request's way to a slot: queue, and gather the longest prefix that other slots and other workers have."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from kvmesh.errors import ApiError, Unavailable
from kvmesh.prefix import Tokens, rewinds, scoped
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker import decisions
from kvmesh_worker.decisions import Offer
from kvmesh_worker.engine import Emit, Prompt, Request, Usage
from kvmesh_worker.peers import Peers
from kvmesh_worker.slot_cache import SlotCache
from kvmesh_worker.slot_run import SlotRun, checkpoint
from kvmesh_worker.slots import OPENING_TOKENS, Held, Job, Slot
from kvmesh_worker.trail import Trail

# Something to wait for, without a slot, before the next try.
Detour = Callable[[], Awaitable[None]]

_MOST_DETOURS = 8


class Generation:
    def __init__(
        self,
        cache: SlotCache,
        peers: Peers | None,
        message: pb.GenerateRequest,
        request: Request,
        emit: Emit,
        tell: Callable[[pb.GenerateEvent], None],
        queue_seconds: float,
    ) -> None:
        self._cache = cache
        self._engine = cache.engine
        self._peers = peers
        self._message = message
        self._request = request
        self._emit = emit
        self._arrived = time.monotonic() - message.waited_seconds
        self._queue_seconds = queue_seconds - message.waited_seconds
        self._namespace = scoped(self._engine.namespace_of(request), message.tenant, message.salt)
        cache.archive.owners.note_tenant(self._namespace, message.tenant)
        rendering = message.rendering
        prompt = Prompt(Tokens(rendering.tokens), rendering.media) if message.HasField("rendering") else None
        self.trail = Trail(message, request, self._namespace, prompt, cache.meter, tell)
        # The jobs, slots and peers that have been waited for, each at most once.
        self._tried: set[object] = set()
        self._fork = 0
        self._stored_before_fetch: int | None = None

    @asynccontextmanager
    async def _turn(self, *, everything: bool = False) -> AsyncIterator[None]:
        turn = self._cache.queue.turn(
            self._arrived,
            self._queue_seconds - self.trail.seconds["queue"],
            self.trail.queued,
            self._message.tenant,
            everything=everything,
        )
        async with AsyncExitStack() as stack:
            try:
                with self.trail.phase("queue"):
                    await stack.enter_async_context(turn)
            except TimeoutError:
                raise Unavailable("the request waited too long for a free slot") from None
            if self.trail.told:
                # The slots were last checked before it waited.
                await self._cache.refresh()
            yield

    async def _reply(self, data: bytes) -> None:
        await self._emit(data)
        self.trail.reasoned = self.trail.reasoned or b'"reasoning_content":"' in data or b"<think>" in data

    async def run(self) -> pb.Outcome:
        """Raises ApiError, EngineDown or TurnedAway."""
        return self.trail.outcome(await (self._in_all_slots() if self._request.takes_any_slot else self._in_one_slot()))

    async def _in_all_slots(self) -> Usage:
        cache = self._cache
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._turn(everything=True))
            for slot in cache.slots:
                await stack.enter_async_context(cache.lease(slot, Job(self._namespace)))
            self.trail.accepted()
            for slot in cache.slots:
                await cache.protect(slot, b"", Tokens())
            before = [slot.held for slot in cache.slots]
            for slot in cache.slots:
                slot.held = Held()
            try:
                with self.trail.phase("generate"):
                    return await self._engine.generate(0, self._request, self._emit, reuse=False, earlier=None)
            except ApiError as error:
                # An engine that does not offer this has touched no slot.
                for slot, held in zip(cache.slots, before, strict=True) if error.status == 501 else ():
                    slot.held = held
                raise

    def _resident_slot(self) -> Slot | None:
        message = self._message
        return None if message.warm else self._cache.continuing(self._namespace, message.turn, message.previous_turn)

    async def _in_one_slot(self) -> Usage:
        cache = self._cache
        while True:
            if not self.trail.prompt and not self._resident_slot():
                with self.trail.phase("render"):
                    self.trail.prompt = await self._engine.render(self._request)
            if self.trail.prompt and not self.trail.prompt.media:
                self._engine.check_fits(len(self.trail.prompt.tokens))
            async with self._turn():
                result = await (self._rendered(self.trail.prompt) if self.trail.prompt else self._unrendered())
            if isinstance(result, Usage):
                return result
            if result:
                cache.sharing += 1
                try:
                    with self.trail.phase("share"):
                        await result()
                finally:
                    cache.sharing -= 1

    async def _unrendered(self) -> Usage | None:
        if not (slot := self._resident_slot()):
            return None
        job = Job(self._namespace, reply_seconds=self._reply_seconds())
        async with self._cache.lease(slot, job):
            self.trail.job = job
            self.trail.accepted(slot.held.length)
            with self.trail.phase("generate"):
                return await SlotRun(self._cache, slot, job, self._request, None).generate(
                    self._reply, self._message.turn
                )

    async def _rendered(self, prompt: Prompt) -> Usage | Detour:
        cache, namespace, job = self._cache, self._namespace, self._job(prompt)
        if self._message.warm and not job.prompt:
            raise ApiError("this engine's state cannot be stored, so there is nothing to warm", status=501)
        wanted = job.prompt[:-1]
        stored = cache.archive.longest(namespace, wanted)
        slot = cache.choose(namespace, prompt.tokens[:-1], stored)
        resident = slot.held.usable(namespace, wanted)
        if detour := self._from_slots(slot, wanted, resident, stored):
            self.trail.accepted()
            return detour
        job.done = job.step_end = max(resident, stored)
        stops = [job.limit] if cache.stops_at_limit(job) else []
        job.pauses = cache.step_end(job, stops) is not None
        # Nothing is awaited between looking at the other jobs and adding ours, so a common prefix has one leader.
        async with cache.lease(slot, job):
            self.trail.accepted(resident)
            run = SlotRun(cache, slot, job, self._request, prompt)
            async with cache.archive.expecting(self._engine, slot, cache.meter, namespace, wanted):
                with self.trail.phase("share"):
                    if detour := await self._from_peers(wanted, resident, stored):
                        return detour
                self.trail.job = job
                with self.trail.phase("restore"):
                    if await run.prepare():
                        fetched = self._stored_before_fetch is not None and job.done > self._stored_before_fetch
                        self.trail.source = "peer" if fetched else "store"
            if job.done < stored and (rates := cache.meter.rates).worth(resident, stored) <= rates.restoring(stored):
                self.trail.offered = max(self.trail.offered, stored)
            if job.done != resident:
                self.trail.accepted(job.done)
            with self.trail.phase("prefill"):
                usage = await run.prefill(warm=self._message.warm, fork=self._fork)
            if self._message.warm:
                return usage
            with self.trail.phase("generate"):
                return await run.generate(self._reply, self._message.turn)

    def _reply_seconds(self) -> float:
        meter, most = self._cache.meter, self._request.max_tokens
        return min(meter.reply.seconds, most * meter.rates.decode) if most else meter.reply.seconds

    def _job(self, prompt: Prompt) -> Job:
        facts, length = self._engine.facts, len(prompt.tokens)
        if not facts.layout or self._engine.namespace_of(self._request) != facts.namespace:
            return Job(self._namespace, reply_seconds=self._reply_seconds())
        if prompt.media:
            limit = prompt.text_tokens
        elif rewinds(self._namespace):
            limit = length - 1
        else:
            limit = checkpoint(length, facts, self._request)
        return Job(self._namespace, prompt.tokens, limit, reply_seconds=self._reply_seconds())

    def _best[T](self, offers: list[tuple[Offer, T]], resident: int, stored: int) -> tuple[Offer, T] | None:
        rates = self._cache.meter.rates
        self.trail.offered = max([self.trail.offered, *(offer.tokens for offer, _ in offers)])
        gains = [decisions.gain(offer, resident, stored, rates) for offer, _ in offers]
        if len(self._tried) >= _MOST_DETOURS or max(gains, default=0) <= 0:
            return None
        return offers[gains.index(max(gains))]

    def _from_slots(self, chosen: Slot, wanted: Tokens, resident: int, stored: int) -> Detour | None:
        offers = self._cache.offers(self._namespace, wanted)
        untried = [
            (offer, slot) for offer, slot in offers if slot is not chosen and (slot.job or slot) not in self._tried
        ]
        if not (best := self._best(untried, resident, stored)):
            return None
        offer, slot = best
        self._tried.add(slot.job or slot)

        async def wait() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(decisions.patience(offer, max(resident, stored), self._cache.meter.rates)):
                    await self._cache.share(slot, self._namespace, wanted[: offer.tokens])

        return wait

    async def _from_peers(self, wanted: Tokens, resident: int, stored: int) -> Detour | None:
        if not self._peers:
            return None
        meter, have = self._cache.meter, max(resident, stored)
        if not decisions.asks_peers(have, len(wanted), self._message.previous_tokens, meter.rates):
            return None
        # A router renders a request only when it has workers to choose from.
        expected = self._message.HasField("rendering")
        offers = await self._peers.offers(self._namespace, wanted, have, meter, self._tried, expected=expected)
        self._fork = max([self._fork, *(offer.fork for offer, _ in offers)])
        if not (best := self._best(offers, resident, stored)):
            return None
        offer, peer = best
        # While only a template's opening is fetched, the peer may begin on the whole prompt, so it is asked once more.
        opening = peer.id, OPENING_TOKENS
        self._tried.add(opening if offer.tokens <= OPENING_TOKENS and opening not in self._tried else peer.id)
        self._stored_before_fetch = self._stored_before_fetch or stored
        return partial(self._peers.obtain, peer, offer, self._namespace, wanted, have, meter)
