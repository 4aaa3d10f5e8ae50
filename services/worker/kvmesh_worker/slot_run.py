"""A request's steps inside its leased slot: save what is there, restore, compute the prompt, reply."""

import math
import time
from contextlib import suppress
from dataclasses import replace

from kvmesh.errors import ApiError
from kvmesh.prefix import Tokens, rewinds
from kvmesh.tasks import uninterrupted
from kvmesh_worker import decisions
from kvmesh_worker.engine import Emit, EngineDown, EngineFacts, Prompt, Request, Usage
from kvmesh_worker.idle_saves import due_before_the_end
from kvmesh_worker.slot_cache import SlotCache
from kvmesh_worker.slots import BOUNDARY_MARGIN, OPENING_TOKENS, Held, Job, Slot


def _boundary(prompt_end: int, facts: EngineFacts, request: Request) -> int:
    """Clients replay a reply differently from how it was generated, so the next turn repeats only this much."""
    return max(0, prompt_end - (facts.header_tokens if request.chat else 0) - BOUNDARY_MARGIN)


def checkpoint(prompt_end: int, facts: EngineFacts, request: Request) -> int:
    """Where a turn's state is kept, if it cannot be cut."""
    return max(0, prompt_end - facts.turn_mark) if facts.turn_mark else _boundary(prompt_end, facts, request)


class SlotRun:
    def __init__(self, cache: SlotCache, slot: Slot, job: Job, request: Request, prompt: Prompt | None) -> None:
        """Without a `prompt`, the request continues the slot's conversation and only `generate` is called."""
        self._cache = cache
        self._engine = cache.engine
        self._slot = slot
        self._job = job
        self._request = replace(request, prompt=prompt)
        self._prompt = prompt
        self._namespace = job.namespace
        self._earlier: Usage | None = None

    async def prepare(self) -> bool:
        """Returns whether state was restored."""
        assert self._prompt
        cache, slot, job, wanted = self._cache, self._slot, self._job, self._prompt.tokens[:-1]
        await cache.protect(slot, self._namespace, wanted)
        await cache.serve_forks(slot, job)
        restored = bool(job.prompt) and await cache.restore(slot, self._namespace, wanted)
        job.reused = job.done = job.step_end = slot.held.usable(self._namespace, wanted)
        return restored

    async def _anchors(self, fork: int) -> list[int]:
        """Where other prompts are likely to fork from this one, if the state cannot be cut there afterwards."""
        job = self._job
        if rewinds(self._namespace) or not job.prompt:
            return []
        # A little early, since two questions often begin with the same words and a third with others.
        forks = {max(fork, self._cache.archive.store.tree.fork(self._namespace, job.prompt)) - 2 * BOUNDARY_MARGIN}
        if not job.done:
            forks.add(job.prompt.shared_with(await self._engine.preamble(self._request)))
        return [fork for fork in forks if fork < job.limit and self._pays(job.done + 4 * BOUNDARY_MARGIN, fork)]

    def _pays(self, kept: int, position: int) -> bool:
        return decisions.saves(kept, position, self._cache.meter.rates, stalled=len(self._cache.jobs))

    async def prefill(self, *, warm: bool, fork: int) -> Usage:
        """Computes a long prompt in steps, between which it can be cancelled, or saved for those who wait for it.

        `fork` is where a peer has seen it part from another prompt.
        """
        assert self._prompt
        cache, slot, job = self._cache, self._slot, self._job
        anchors, media = await self._anchors(fork), self._prompt.media
        # Beyond the limit there is an image, or state that cannot be taken back.
        stops = [*anchors, job.limit] if warm or media or cache.stops_at_limit(job) else anchors
        while end := cache.step_end(job, stops + [len(fork.tokens) for fork in job.forks]):
            job.step_end, job.pauses = end, True
            await cache.give_way(job)
            await uninterrupted(self._step(job.prompt[:end]))
            # A later save reaches back to here if the engine keeps checkpoints of its own and saves them too.
            last_chance = end == job.limit and (media or not self._engine.facts.saves_marks)
            kept = cache.archive.longest(self._namespace, slot.held.tokens) if last_chance else end
            if end in anchors or (end in stops and self._pays(kept, end)):
                await cache.save_leased(slot, anchor=end in anchors or media)
            await cache.serve_forks(slot, job)
            await cache.save_in_passing(slot)
        job.pauses = False
        if warm:
            await cache.save_leased(slot, anchor=True)
            await cache.archive.flush()
        else:
            await cache.stay_behind(job)
        return self._earlier or Usage(job.done, 0, 0)

    def _may_reuse(self, held: Held, prompt: Tokens) -> bool:
        if len(prompt) == held.length and not self._engine.facts.survives_repeats:
            return False
        shared = held.shared(self._namespace, prompt[:-1])
        if self._engine.swaps_slots and 2 * shared <= held.length:
            return False
        # Below its floor the slot lacks cells, which with --swa-full the engine would not notice.
        return held.namespace == self._namespace and shared >= held.floor

    def _ours(self, prompt: Tokens) -> float:
        """The most that a step may reuse and still be stored. Other clients' state may have been shifted."""
        if not self._engine.facts.shared:
            return math.inf
        return self._cache.computed_here(self._namespace, prompt) + OPENING_TOKENS

    async def _step(self, tokens: Tokens) -> None:
        slot, before = self._slot, self._slot.held
        reuse, ours = self._may_reuse(before, tokens), self._ours(tokens)
        slot.held = before.surviving(self._namespace, tokens)
        try:
            usage = await self._engine.prefill(slot.id, tokens, reuse=reuse)
        except ApiError as error:
            slot.held = before if error.status < 500 else Held()
            raise
        saved, floor = min(before.saved, usage.reused), min(before.floor, usage.reused)
        storable = usage.reused <= ours
        slot.held = Held(self._namespace, tokens, prompt_end=len(tokens), saved=saved, storable=storable, floor=floor)
        self._measure(usage)
        self._job.done, self._earlier = len(tokens), usage.after(self._earlier)

    def _measure(self, usage: Usage) -> None:
        others = sum(not job.replying_since for job in self._cache.jobs if job is not self._job)
        self._cache.meter.step(usage, computing=others + 1)

    async def generate(self, emit: Emit, turn: bytes) -> Usage:
        slot, job, prompt, before = self._slot, self._job, self._prompt, self._slot.held
        reuse = self._may_reuse(before, prompt.tokens) if prompt else before.namespace == self._namespace
        ours = self._ours(prompt.tokens if prompt else before.tokens)
        # Of a prompt that was not rendered, we learn only afterwards how much of the slot it kept.
        slot.held = before.surviving(self._namespace, prompt.tokens) if prompt else replace(before, turn=b"")

        async def reply(data: bytes) -> None:
            first, job.replying_since = not job.replying_since, job.replying_since or time.monotonic()
            await emit(data)
            if first:
                self._cache.changed.notify()

        job.asked, job.streams = time.monotonic(), self._request.flag("stream")
        try:
            usage = await self._engine.generate(slot.id, self._request, reply, reuse=reuse, earlier=self._earlier)
        except ApiError as error:
            slot.held = self._counted(before) if error.status < 500 and not job.replying_since else Held()
            raise
        except BaseException:
            slot.held = self._counted(self._interrupted(before))
            # The engine has not said how much it reused.
            slot.held = replace(slot.held, storable=slot.held.storable and not self._engine.facts.shared)
            raise
        finally:
            slot.used = time.monotonic()
        total = usage.after(self._earlier)
        frontier = total.computed > 1 or (before.frontier and before.turn == turn)
        slot.held = replace(self._counted(self._finished(before, usage)), turn=turn, frontier=frontier)
        slot.held = replace(slot.held, storable=slot.held.storable and usage.reused <= ours)
        self._measure(usage)
        self._cache.meter.reply.add(1, usage.generate_seconds)
        self._cache.meter.service.add(1, time.monotonic() - job.started)
        if due_before_the_end(self._cache, slot, stream=self._request.flag("stream")):
            with suppress(EngineDown):
                await self._cache.save_leased(slot)
        return total

    def _counted(self, held: Held) -> Held:
        """With the engine's own count of the slot, where it has one."""
        if (length := self._engine.length(self._slot.id)) is None or not held.namespace:
            return held
        return replace(held, unknown=max(0, length - len(held.tokens))) if length else Held()

    def _finished(self, before: Held, usage: Usage) -> Held:
        prompt, facts = self._prompt, self._engine.facts
        tokens = prompt.tokens if prompt else before.tokens[: usage.reused]
        # An engine that has media, for which our tokens are placeholders, or that matches text counts differently.
        prompt_end = len(tokens) if prompt and (prompt.media or facts.matches_text) else usage.reused + usage.computed
        mark = max(checkpoint(prompt_end, facts, self._request), min(self._job.done, prompt_end - 1))
        return Held(
            self._namespace,
            tokens,
            # The last token that was generated is not in the slot.
            unknown=max(0, prompt_end + max(0, usage.generated - 1) - len(tokens)),
            prompt_end=prompt_end,
            boundary=_boundary(prompt_end, facts, self._request),
            saved=min(before.saved, usage.reused),
            storable=bool(self._job.prompt) and not prompt.media if prompt else before.storable,
            mark=mark if facts.sets_marks else 0,
            floor=min(before.floor, usage.reused),
        )

    def _interrupted(self, before: Held) -> Held:
        """The slot then holds an unknown number of tokens, which the next save will tell."""
        kept, prompt, job = self._slot.held, self._prompt, self._job
        if not self._engine.facts.survives_repeats:
            return Held()
        if prompt and job.replying_since:
            reused = min(job.done, before.shared(self._namespace, prompt.tokens))
            return self._finished(before, Usage(reused, len(prompt.tokens) - reused, 0, generated=2))
        prompt_end = len(prompt.tokens) if prompt else before.length + 1
        if not prompt:
            # It may have replayed the last reply differently.
            kept = before.surviving(self._namespace, before.tokens[: before.boundary])
        unknown = max(1, prompt_end - len(kept.tokens))
        return replace(kept, unknown=unknown, prompt_end=prompt_end, boundary=0) if kept.namespace else kept
