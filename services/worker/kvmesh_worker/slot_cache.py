"""The slots of one run of an engine, as the top tier of the cache: leasing, saving and restoring them."""

import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from kvmesh.prefix import Name, Tokens, rewinds
from kvmesh.tasks import Background, Notifier, uninterrupted
from kvmesh_worker import decisions
from kvmesh_worker.archive import Archive
from kvmesh_worker.decisions import Offer
from kvmesh_worker.engine import Engine, EngineDown
from kvmesh_worker.meter import Meter
from kvmesh_worker.slot_queue import SlotQueue
from kvmesh_worker.slots import OPENING_TOKENS, Fork, Held, Job, Slot


class SlotCache:
    def __init__(self, engine: Engine, archive: Archive, changed: Notifier) -> None:
        self.engine = engine
        self.archive = archive
        self.changed = changed
        self.meter = Meter(engine.facts)
        self.slots = [Slot(number) for number in range(engine.facts.slots)]
        self._at_once = 1 if engine.facts.piped else len(self.slots)
        self.queue = SlotQueue(self._at_once)
        # Requests that have given their slot back while they wait for a prefix.
        self.sharing = 0
        self._saves = Background()
        # How many requests in a row have begun another conversation than their slot's.
        self._newcomers = 0
        # What a shared engine moved to its own cache before we had saved it.
        self._parked: deque[Held] = deque(maxlen=64)

    @property
    def jobs(self) -> list[Job]:
        return [slot.job for slot in self.slots if slot.job]

    @property
    def crowded(self) -> bool:
        """Whether conversations are taking turns in the slots."""
        return self._newcomers > 1

    def wait_seconds(self) -> float:
        """Until a request that came now would get a slot."""
        rates = self.meter.rates
        free_in = sorted(slot.job.seconds_left(rates) if slot.job else 0 for slot in self.slots)[-self._at_once :]
        rounds, place = divmod(len(self.queue) + self.sharing, self._at_once)
        return free_in[place] + rounds * self.meter.service.seconds

    def continuing(self, namespace: Name, turn: bytes, previous_turn: bytes) -> Slot | None:
        """A free slot in which a request can run unrendered, since no other place holds more of it."""
        facts = self.engine.facts
        # State that does not rewind must stop at a checkpoint, for which its tokens are needed.
        if not (previous_turn and facts.survives_repeats) or (facts.layout and not facts.layout.rewinds):
            return None
        for slot in () if self.engine.swaps_slots or facts.matches_text else self.slots:
            held = slot.held
            if not slot.job and (held.namespace, held.turn) == (namespace, previous_turn):
                # After a failed save, only rendering makes the conversation storable again.
                lapsed = facts.layout and not held.storable
                return slot if not lapsed and (held.frontier or turn == previous_turn) else None
        return None

    def choose(self, namespace: Name, wanted: Tokens, stored: int) -> Slot:
        free = [slot for slot in self.slots if not slot.job]
        savable = [slot.held for slot in free if slot.held.storable]
        reachable = max([stored, *(min(held.usable(namespace, wanted), len(held.tokens)) for held in savable)])
        contents = [(slot.held, time.monotonic() - slot.used) for slot in free]
        return free[decisions.choose_slot(contents, namespace, wanted, reachable, self.meter.rates)]

    @asynccontextmanager
    async def lease(self, slot: Slot, job: Job) -> AsyncIterator[None]:
        """The job is visible to other requests at once, before anything is awaited."""
        slot.job = job
        goes_on = not job.prompt or slot.held.continued_by(job.namespace, job.prompt[:-1])
        self._newcomers = 0 if goes_on else self._newcomers + 1
        self.changed.notify()
        try:
            if self.engine.facts.shared:
                await self._before_sharing(job)
            async with slot.lock:
                yield
        finally:
            slot.job = None
            self.changed.notify()
            if job.forks:
                self._saves.spawn(self._save_for(slot, job.forks))

    async def _before_sharing(self, job: Job) -> None:
        """Saves the idle slots, if that pays, since a shared engine may empty any of them for the job."""
        if job.namespace != self.engine.facts.namespace:
            self.engine.keep_apart()
        for slot in self.slots:
            held = slot.held
            worthwhile = decisions.saves(held.saved, held.length, self.meter.rates, stalled=len(self.jobs))
            if held.unsaved and not slot.job and worthwhile:
                await self.save(slot)

    def stops_at_limit(self, job: Job) -> bool:
        """Whether the turn gets its checkpoint only if a step ends there."""
        return not (rewinds(job.namespace) or self.engine.facts.turn_mark)

    def step_end(self, job: Job, stops: list[int]) -> int | None:
        if self.engine.facts.shared:
            # A part of the prompt would cut back what such an engine holds of the whole.
            return min((stop for stop in stops if job.done < stop <= job.limit), default=None)
        return decisions.step_end(job.done, job.limit, stops, self.meter.rates)

    async def give_way(self, job: Job) -> None:
        while seconds := decisions.giving_way(job, self.jobs, self.meter.rates, started := time.monotonic()):
            # The others' estimates also change without notice.
            await self.changed.wait(min(seconds, 0.05))
            job.gave_way += time.monotonic() - started

    async def stay_behind(self, job: Job) -> None:
        """Only for the jobs that are here now, so that newcomers cannot hold it up for ever."""
        # A shared engine could meanwhile give the slot, with what we restored, to another request.
        present = [] if self.engine.facts.shared else self.jobs
        while seconds := decisions.staying_behind(
            job, [each for each in self.jobs if each in present], self.meter.rates, time.monotonic()
        ):
            await self.changed.wait(seconds)

    async def refresh(self, *, wake: bool = True) -> None:
        """Forgets what idle slots have lost. Raises EngineDown if the engine's run is over."""
        before = [slot.held for slot in self.slots]
        lost = await self.engine.lost_slots(wake=wake)
        for slot, held in zip(self.slots, before, strict=True):
            if slot.id in lost and slot.held is held and held.length and not (slot.job or slot.lock.locked()):
                if self.engine.facts.clears_idle and slot.held.saved < slot.held.length:
                    self._parked.append(slot.held)
                slot.held = Held()
                self.changed.notify()

    def forget(self, doomed: Callable[[Name], bool]) -> None:
        self._parked = deque((held for held in self._parked if not doomed(held.namespace)), self._parked.maxlen)
        self.engine.forget_prompts()

    def computed_here(self, namespace: Name, prompt: Tokens) -> int:
        """How much of the prompt our own requests are known to have computed."""
        helds = [held for held in (*(slot.held for slot in self.slots), *self._parked) if held.storable]
        shared = [(held, held.shared(namespace, prompt)) for held in helds]
        resident = (held.length if count == len(held.tokens) > 0 else count for held, count in shared)
        stored = self.archive.longest(namespace, prompt), self.archive.store.tree.rows(namespace, prompt).length
        return max([*stored, *resident])

    def offers(self, namespace: Name, wanted: Tokens) -> list[tuple[Offer, Slot]]:
        """What each slot could contribute to the prompt, if it were saved."""
        rates, offers = self.meter.rates, []
        for slot in self.slots:
            held, job = slot.held, slot.job
            now = held.usable(namespace, wanted) if held.storable else 0
            later = job.coming(namespace, wanted) if job else 0
            tokens = max(now, later)
            seconds = rates.saving(max(tokens, held.length))
            if job and job.pauses:
                seconds += rates.compute(job.done, max(later, job.step_end))
            elif job:
                seconds += job.seconds_left(rates)
            if tokens > 0:
                offers.append((Offer(tokens, seconds, computing=bool(job and job.pauses and later > now)), slot))
        return offers

    async def share(self, slot: Slot, namespace: Name, prefix: Tokens) -> None:
        """Returns once the slot has been saved with that prefix, or its job has ended."""
        job = slot.job
        coming = job.coming(namespace, prefix) if job else 0
        fork = Fork(prefix[: max(coming, slot.held.shared(namespace, prefix))])
        if not job:
            self._saves.spawn(self._save_for(slot, [fork]))
            await fork.reached.wait()
            return
        job.forks.append(fork)
        try:
            await fork.reached.wait()
        finally:
            with suppress(ValueError):
                job.forks.remove(fork)

    async def _save_for(self, slot: Slot, forks: list[Fork]) -> None:
        try:
            with suppress(EngineDown):
                await self.save(slot)
        finally:
            for fork in forks:
                fork.reached.set()

    async def serve_forks(self, slot: Slot, job: Job) -> None:
        """Saves the leased slot if that frees a request which waits for it."""
        while reached := [fork for fork in job.forks if slot.held.tokens.packed.startswith(fork.tokens.packed)]:
            if slot.held.unsaved or any(self._lacks(slot, fork.tokens) for fork in reached):
                await self.save_leased(slot, anchor=not slot.held.boundary)
            job.forks[:] = [fork for fork in job.forks if fork not in reached]
            for fork in reached:
                fork.reached.set()

    def _lacks(self, slot: Slot, tokens: Tokens) -> bool:
        return self.archive.longest(slot.held.namespace, tokens) < len(tokens)

    async def save_leased(self, slot: Slot, *, anchor: bool = False) -> None:
        """The caller holds the slot's lock. With `anchor`, other prompts are expected to fork where it ends."""
        await uninterrupted(self.archive.save(self.engine, slot, self.meter, self._lull, anchor=anchor))
        self.changed.notify()

    async def _lull(self) -> None:
        """Returns once no request is waiting for its first token."""
        while not all(job.replying_since for job in self.jobs):
            await self.changed.wait()

    async def save(self, slot: Slot) -> None:
        """Waits until the slot is idle, and saves it unless all of it is saved."""
        async with slot.lock:
            if slot.held.unsaved or self._lacks(slot, slot.held.tokens):
                await self.save_leased(slot)

    async def save_in_passing(self, slot: Slot) -> None:
        if decisions.saves_in_passing(slot.held, self.meter.rates, stalled=len(self.jobs)):
            await self.save_leased(slot)

    async def protect(self, slot: Slot, namespace: Name, wanted: Tokens) -> None:
        """Saves what running the prompt in the locked slot would destroy, if that pays."""
        held = slot.held
        if not held.storable:
            return
        if held.continued_by(namespace, wanted):
            # Only a save tells whether the unknown tokens are the prompt's. That matters if they may be those of
            # another branch, or if the engine could not take them back.
            branches = max(held.prompt_end, self.archive.longest(namespace, wanted)) > len(held.tokens)
            final = not (rewinds(namespace) or held.mark)
            needed = (branches or final) and held.usable(namespace, wanted) > len(held.tokens)
        else:
            kept = max(held.surviving(namespace, wanted).length, self.archive.longest(held.namespace, held.tokens))
            needed = decisions.saves(kept, held.length, self.meter.rates, stalled=len(self.jobs))
            # A guess about the unknown tokens must not stand in for a restore.
            needed |= held.usable(namespace, wanted) > len(held.tokens)
        if needed:
            await self.save_leased(slot)

    async def restore(self, slot: Slot, namespace: Name, wanted: Tokens) -> bool:
        if self.engine.places_requests:
            # It finds what its idle slots hold by itself. Given a shorter state, it would not look in its own cache.
            theirs = max([OPENING_TOKENS, *(held.usable(namespace, wanted) for held in self._parked)])
            idle = (each.held.shared(namespace, wanted) for each in self.slots if not each.job)
            stored, rates = self.archive.longest(namespace, wanted), self.meter.rates
            if max([theirs - 1, *idle]) >= stored:
                return False
            # Asking can take a save of every slot.
            worth_asking = rates.worth(stored, len(wanted)) > len(self.slots) * rates.saving(len(wanted))
            if worth_asking and await self.engine.holds_more(wanted, stored):
                return False
        return await uninterrupted(self.archive.restore(self.engine, slot, self.meter, namespace, wanted))

    async def load(self, slot: Slot, tokens: Tokens) -> int:
        """Waits until the slot is idle, and replaces its content, which is saved first, with a stored prefix."""
        namespace = self.engine.facts.namespace
        async with slot.lock:
            if slot.held.unsaved:
                await self.save_leased(slot)
            await self.restore(slot, namespace, tokens)
            self.changed.notify()
            return slot.held.shared(namespace, tokens)
