"""One request's way through a worker: queue, gather the longest prefix, restore, compute, reply."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from kvmesh.errors import ApiError, Unavailable
from kvmesh.prefix import Tokens
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker import decisions
from kvmesh_worker.decisions import Offer
from kvmesh_worker.engine import Emit, Prompt, Request, Usage
from kvmesh_worker.peers import Peers
from kvmesh_worker.slot_cache import SlotCache
from kvmesh_worker.slots import Held, Job, Slot

T = TypeVar("T")
Detour = Callable[[], Awaitable[None]]

_MOST_DETOURS = 8


class Generation:
    def __init__(
        self, cache: SlotCache, peers: Peers, message: pb.GenerateRequest, request: Request, emit: Emit
    ) -> None:
        self._cache = cache
        self._engine = cache.engine
        self._peers = peers
        self._request = request
        self._emit = emit
        self._turn, self._previous_turn = message.turn, message.previous_turn
        self._arrived = time.monotonic() - message.waited_seconds
        self._namespace = self._engine.namespace_of(request)
        rendering = message.rendering
        self._prompt = Prompt(Tokens(rendering.tokens), rendering.media) if message.HasField("rendering") else None
        # The jobs, slots and peers that have been waited for, each at most once.
        self._tried: set[object] = set()
        self._source = "slot"
        self._stored_before_fetch: int | None = None
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[name] += time.perf_counter() - started

    async def run(self, tell: Callable[[pb.GenerateEvent], None], queue_seconds: float) -> pb.Outcome:
        """Raises ApiError, EngineDown or TurnedAway."""
        cache, told = self._cache, set[str]()

        def announce(event: pb.GenerateEvent) -> None:
            if not told & {"accepted", kind := str(event.WhichOneof("event"))}:
                told.add(kind)
                tell(event)

        accepted = partial(announce, pb.GenerateEvent(accepted=pb.Accepted()))
        queued = partial(announce, pb.GenerateEvent(queued=pb.Queued()))
        queue_seconds -= time.monotonic() - self._arrived
        while True:
            if not self._prompt and not cache.continuing(self._namespace, self._turn, self._previous_turn):
                with self._phase("render"):
                    self._prompt = await self._engine.render(self._request)
            asked = time.monotonic()
            try:
                async with cache.queue.turn(self._arrived, queue_seconds - self._seconds["queue"], queued):
                    self._seconds["queue"] += time.monotonic() - asked
                    result = await self._take_turn(accepted)
            except TimeoutError:
                raise Unavailable("the request waited too long for a free slot") from None
            if isinstance(result, Usage):
                return pb.Outcome(
                    source=self._source if result.reused else "none",
                    prompt_tokens=result.reused + result.computed,
                    reused_tokens=result.reused,
                    seconds=self._seconds,
                )
            if result:
                cache.sharing += 1
                try:
                    with self._phase("share"):
                        await result()
                finally:
                    cache.sharing -= 1

    async def _take_turn(self, accepted: Callable[[], None]) -> Usage | Detour | None:
        """Serves the request, or returns what to wait for, without a slot, before the next try."""
        cache, namespace = self._cache, self._namespace
        if not self._prompt:
            slot = cache.continuing(namespace, self._turn, self._previous_turn)
            if not slot:
                return None
            job = self._job(Tokens(), 0)
            async with cache.lease(slot, job):
                accepted()
                return await self._generate(slot, job, None)

        prompt = self._prompt.tokens if self._storable else Tokens()
        stored = cache.archive.longest(namespace, prompt)
        slot = cache.choose(namespace, self._prompt.tokens, stored)
        resident = slot.held.usable(namespace, prompt)
        have = max(resident, stored)
        if detour := self._from_slots(slot, prompt, resident, stored):
            accepted()
            return detour
        # Nothing is awaited between looking at the other jobs and adding ours, so a common prefix has one leader.
        job = self._job(prompt, have)
        async with cache.lease(slot, job):
            accepted()
            with self._phase("share"):
                if detour := await self._from_peers(prompt, resident, stored):
                    return detour
            with self._phase("restore"):
                await self._prepare(slot, job)
            with self._phase("prefill"):
                earlier = await self._prefill(slot, job)
            return await self._generate(slot, job, earlier)

    @property
    def _storable(self) -> bool:
        facts, prompt = self._engine.facts, self._prompt
        usual = facts.layout is not None and self._namespace == facts.namespace
        return usual and prompt is not None and not prompt.media and len(prompt.tokens) < facts.context

    def _job(self, prompt: Tokens, have: int) -> Job:
        meter, most = self._cache.meter, self._request.max_tokens
        reply_seconds = min(meter.reply.seconds, most * meter.rates.decode) if most else meter.reply.seconds
        pauses = decisions.step_end(have, len(prompt), (), meter.rates) is not None
        return Job(self._namespace, prompt, have, have, reply_seconds, pauses)

    def _best(self, offers: list[tuple[Offer, T]], resident: int, stored: int) -> tuple[Offer, T] | None:
        rates = self._cache.meter.rates
        gains = [decisions.gain(offer, resident, stored, rates) for offer, _ in offers]
        if len(self._tried) >= _MOST_DETOURS or max(gains, default=0) <= 0:
            return None
        return offers[gains.index(max(gains))]

    def _from_slots(self, chosen: Slot, prompt: Tokens, resident: int, stored: int) -> Detour | None:
        offers = self._cache.offers(self._namespace, prompt)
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
                    await self._cache.share(slot, self._namespace, prompt[: offer.tokens])

        return wait

    async def _from_peers(self, prompt: Tokens, resident: int, stored: int) -> Detour | None:
        meter, have = self._cache.meter, max(resident, stored)
        offers = await self._peers.offers(self._namespace, prompt, have, meter.rates, self._tried)
        if not (best := self._best(offers, resident, stored)):
            return None
        offer, peer = best
        self._tried.add(peer.id)
        self._stored_before_fetch = self._stored_before_fetch or stored
        return partial(self._peers.obtain, peer, offer, self._namespace, prompt, have, meter)

    async def _prepare(self, slot: Slot, job: Job) -> None:
        assert self._prompt
        if len(self._prompt.tokens) >= self._engine.facts.context:
            # The engine will refuse it, in its own words, before it touches the slot.
            return
        await self._cache.protect(slot, self._namespace, self._prompt.tokens)
        await self._cache.serve_forks(slot, job)
        if job.prompt and await self._cache.restore(slot, self._namespace, job.prompt):
            fetched = self._stored_before_fetch is not None and slot.held.length > self._stored_before_fetch
            self._source = "peer" if fetched else "store"
        job.done = job.step_end = slot.held.usable(self._namespace, job.prompt)

    async def _prefill(self, slot: Slot, job: Job) -> Usage | None:
        """Computes a long prompt in steps, between which it can be cancelled, or saved for those who wait for it."""
        cache, total = self._cache, None
        while end := decisions.step_end(
            job.done, len(job.prompt), [len(f.tokens) for f in job.forks], cache.meter.rates
        ):
            tokens, job.step_end, job.pauses = job.prompt[:end], end, True
            before = slot.held
            slot.held = kept = self._kept(before, tokens)
            try:
                usage = await self._engine.prefill(slot.id, tokens, reuse=before.namespace == self._namespace)
            except BaseException as error:
                slot.held = _after_failure(error, before, kept, end)
                raise
            self._measure(usage)
            slot.held = Held(
                self._namespace, tokens, prompt_end=end, saved=min(kept.saved, usage.reused), storable=True
            )
            job.done, total = end, usage.after(total)
            await cache.save_in_passing(slot)
            await cache.serve_forks(slot, job)
        job.pauses = False
        return total

    def _kept(self, held: Held, prompt: Tokens) -> Held:
        """What is certain to stay in the slot once the prompt runs in it."""
        return held.cut_to(held.shared(self._namespace, prompt)) if held.namespace == self._namespace else Held()

    def _measure(self, usage: Usage) -> None:
        computing = sum(not job.replying_since for job in self._cache.jobs) + (usage.generated > 1)
        self._cache.meter.step(usage, computing=computing)

    async def _generate(self, slot: Slot, job: Job, earlier: Usage | None) -> Usage:
        before, prompt, facts = slot.held, self._prompt, self._engine.facts
        reuse = before.namespace == self._namespace
        if prompt and not facts.survives_repeats:
            reuse = reuse and len(prompt.tokens) != before.length
        # Of a prompt that was not rendered, we learn only afterwards how much of the slot it kept.
        slot.held = kept = self._kept(before, prompt.tokens) if prompt else replace(before, turn=b"")

        async def emit(data: bytes) -> None:
            job.replying_since = job.replying_since or time.monotonic()
            await self._emit(data)

        try:
            with self._phase("generate"):
                usage = await self._engine.generate(slot.id, self._request, emit, reuse=reuse, earlier=earlier)
        except BaseException as error:
            if prompt and job.replying_since:
                kept = Held(self._namespace, prompt.tokens, saved=kept.saved, storable=self._storable)
            prompt_end = len(prompt.tokens) if prompt else before.length
            slot.held = _after_failure(error, before, kept, prompt_end) if facts.survives_repeats else Held()
            raise
        finally:
            slot.used = time.monotonic()
        total = usage.after(earlier)
        slot.held = self._held_after(before, usage, total)
        self._measure(usage)
        self._cache.meter.reply.add(1, usage.generate_seconds)
        self._cache.meter.service.add(1, time.monotonic() - job.started)
        return total

    def _held_after(self, before: Held, usage: Usage, total: Usage) -> Held:
        prompt_end = usage.reused + usage.computed
        if self._prompt:
            tokens, storable = self._prompt.tokens, self._storable
        else:
            tokens, storable = before.tokens[: usage.reused], before.storable
        return Held(
            self._namespace,
            tokens,
            # The last token that was generated is not in the slot.
            unknown=max(0, prompt_end + max(0, usage.generated - 1) - len(tokens)),
            prompt_end=prompt_end,
            saved=min(before.saved, usage.reused),
            storable=storable,
            turn=self._turn,
            frontier=total.computed > 1 or (before.frontier and before.turn == self._turn),
        )


def _after_failure(error: BaseException, before: Held, kept: Held, prompt_end: int) -> Held:
    """What a slot holds after a step that was refused, cancelled or broken off."""
    if isinstance(error, ApiError):
        return before if error.status < 500 else Held()
    if not kept.namespace:
        return kept
    return replace(kept, unknown=max(1, prompt_end - len(kept.tokens)), prompt_end=prompt_end)
