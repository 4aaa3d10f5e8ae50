"""A simulated worker: the real chunk tree without files, the real choice of slot, and an engine made of arithmetic."""

from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from kvmesh.cost import Rates
from kvmesh.prefix import CHUNK_TOKENS, NAME_BYTES, Name, chunk_names
from kvmesh_cli.bench.simulate.trace import Request
from kvmesh_router.placement import WorkerFacts
from kvmesh_worker import decisions
from kvmesh_worker.decisions import Offer
from kvmesh_worker.slots import Held
from kvmesh_worker.store.chunk import Chunk
from kvmesh_worker.store.tree import ChunkTree

NAMESPACE = bytes(NAME_BYTES)


class Run:
    """One request on its way."""

    def __init__(self, request: Request, arrived: float) -> None:
        self.request, self.arrived = request, arrived
        self.sequence = request.sequence()
        self.length = request.prompt_tokens
        self.wanted = self.sequence[: self.length - 1]
        self.names = chunk_names(NAMESPACE, self.sequence[: self.length])
        self.first_token = self.end = 0.0
        self.reused = 0
        # The workers that held some of the prompt when the index was last asked, and the time of that.
        self.holders: list[WorkerFacts] = []
        self.looked_up = -1.0
        # The workers whose state it has waited for.
        self.tried: set[str] = set()

    def leading(self, held: Container[Name]) -> int:
        """Tokens in whole chunks, as the index would report them."""
        names = self.names
        if not (held and names and names[0] in held):
            return 0
        return CHUNK_TOKENS * bisect_left(names, True, 1, key=lambda name: name not in held)


@dataclass(eq=False)
class Slot:
    held: Held = field(default_factory=Held)
    names: tuple[Name, ...] = ()
    run: Run | None = None
    used: float = 0


class Worker:
    def __init__(self, id: str, rates: Rates, slots: int, tree: ChunkTree, quota: float) -> None:
        self.id, self.rates, self.tree = id, rates, tree
        self.slots = [Slot() for _ in range(slots)]
        self.running: list[Run] = []
        self.queue: list[Run] = []
        # Requests that wait for state, without a slot.
        self.sharing = 0
        # The number of the last request that was sent here.
        self.last_arrival = -1
        self._quota = quota
        # The engine computes one prompt after another, and this is when it will be through.
        self._computed_at = 0.0
        self.resident: set[Name] = set()
        self._displace = 0.0

    @property
    def load(self) -> int:
        return len(self.running) + len(self.queue) + self.sharing

    @property
    def has_free_slot(self) -> bool:
        return len(self.running) < len(self.slots)

    def facts(self, run: Run, now: float, reply_seconds: float) -> WorkerFacts:
        """Like a router, it knows only how long replies take on average."""
        wait, backlog, computing, slots = 0.0, max(0.0, self._computed_at - now), 0, len(self.slots)
        if self.load >= slots:
            left = sorted(max(r.first_token + reply_seconds - now, (now - r.first_token) / 2) for r in self.running)
            rounds, place = divmod(len(self.queue) + self.sharing, slots)
            free_in = [0.0] * (slots - len(left)) + left
            wait = free_in[place] + rounds * max(free_in[-1], reply_seconds)
        resident = run.leading(self.resident)
        if backlog and resident:
            replying = (slot.names for slot in self.slots if not slot.run or slot.run.first_token <= now)
            last = resident // CHUNK_TOKENS - 1
            if not any(names[last : last + 1] == run.names[last : last + 1] for names in replying):
                resident, computing = 0, resident
        stored, running = run.leading(self.tree.chunks), min(slots, self.load)
        delays, holds = (wait, backlog, self._displace), (stored, resident, computing)
        return WorkerFacts(self.id, NAMESPACE, self.rates, running, *delays, *holds, self.tree.disk_bytes, self._quota)

    def choose(self, run: Run, stored: int, now: float) -> Slot:
        free = [slot for slot in self.slots if not slot.run]
        contents = [(slot.held, now - slot.used) for slot in free]
        return free[decisions.choose_slot(contents, NAMESPACE, run.wanted, stored, self.rates)]

    def offers(self, run: Run, now: float) -> Iterator[Offer]:
        """What each slot could give to the prompt once it is saved."""
        for slot in self.slots:
            tokens, job = slot.held.shared(NAMESPACE, run.wanted), slot.run
            computing = bool(job and job.first_token > now)
            ready = now
            if job:
                ready = job.first_token - self.rates.compute(tokens, job.length) if computing else job.end
            yield Offer(tokens, max(0, ready - now) + self.rates.saving(tokens), computing, self.id)

    def start(self, run: Run, slot: Slot, stored: int, now: float) -> None:
        rates, held = self.rates, slot.held
        run.reused = held.usable(NAMESPACE, run.wanted)
        work, saved = 0.0, min(held.saved, run.reused)
        if stored > run.reused and rates.worth(run.reused, stored) > rates.restoring(stored):
            run.reused, saved, work = stored, stored, rates.restoring(stored)
            self.tree.order.touch(self.tree.match(NAMESPACE, run.wanted).last.name, now)
        if held.length and not held.continued_by(NAMESPACE, run.wanted):
            kept = max(held.shared(NAMESPACE, run.wanted), self.tree.match(NAMESPACE, held.tokens).length)
            if decisions.saves(kept, held.length, rates, stalled=len(self.running) + 1):
                work += rates.saving(held.length)
                self._save(slot, now)
        work += rates.compute(run.reused, run.length)
        begins = max(now, self._computed_at)
        # Replies stand still while the engine saves, restores or computes a prompt.
        for other in self.running:
            other.end += work if other.end > begins else 0
        self._computed_at = run.first_token = begins + work
        run.end = run.first_token + (run.request.reply_tokens - 1) * rates.decode
        slot.held = Held(NAMESPACE, run.sequence, prompt_end=run.length, saved=saved, storable=True)
        slot.run, slot.names = run, run.names
        self.running.append(run)
        self.resident = set().union(*(each.names for each in self.slots))
        self._note_free_slots()

    def finish(self, run: Run, now: float) -> None:
        slot = next(slot for slot in self.slots if slot.run is run)
        slot.run, slot.used = None, now
        self.running.remove(run)
        for each in self.slots:
            pays = not self.load or decisions.saves_in_passing(each.held, self.rates, stalled=len(self.running))
            if each.held.unsaved and not each.run and pays:
                self._save(each, now)
        self._note_free_slots()

    def _note_free_slots(self) -> None:
        free = (slot.held for slot in self.slots if not slot.run)
        self._displace = min((decisions.displace_seconds(held, self.rates) for held in free), default=0)

    def share(self, run: Run, now: float) -> None:
        """Saves the slot that has most of the prompt, or that much of it if its own request is still running."""
        slot = max(self.slots, key=lambda slot: slot.held.shared(NAMESPACE, run.wanted))
        if slot.run:
            tokens = slot.held.shared(NAMESPACE, run.wanted)
            self._store(self.tree.plan(NAMESPACE, run.wanted[:tokens], tokens, self.rates.token_bytes), now)
        else:
            self._save(slot, now)
            self._note_free_slots()

    def _save(self, slot: Slot, now: float) -> None:
        held = slot.held = replace(slot.held, saved=slot.held.length)
        self._store(self.tree.plan(NAMESPACE, held.tokens, held.prompt_end, self.rates.token_bytes), now)

    def fetch(self, peer: Worker, run: Run, now: float) -> int:
        """Returns the bytes that travelled."""
        match = peer.tree.match(NAMESPACE, run.wanted)
        if not match.pieces:
            return 0
        lacking = [chunk for chunk in peer.tree.files_of(match) if chunk.name not in self.tree.chunks]
        stored = self._store(lacking, now)
        if len(stored) == len(lacking):
            peer.tree.mark_copied(match)
        return sum(chunk.file_bytes for chunk in stored)

    def _store(self, chunks: Iterable[Chunk], now: float) -> list[Chunk]:
        tree = self.tree

        def add(chunk: Chunk) -> bool:
            room = self._quota - chunk.disk_bytes
            if room < 0 or not tree.accepts(chunk):
                return False
            tree.evict(room, (chunk.dependency,), now)
            if tree.disk_bytes > room:
                return False
            tree.add(chunk, now)
            for name in tree.replaced_by(chunk):
                tree.remove(name)
            return True

        return list(takewhile(add, chunks))
