"""Replays a trace on a simulated fleet, event by event."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

import numpy as np

from kvmesh.prefix import CHUNK_TOKENS
from kvmesh_cli.bench.simulate.policies import Policy
from kvmesh_cli.bench.simulate.rates import Speeds
from kvmesh_cli.bench.simulate.trace import Request, distinct_tokens
from kvmesh_cli.bench.simulate.worker import NAMESPACE, Run, Worker
from kvmesh_router import placement
from kvmesh_router.placement import WorkerFacts
from kvmesh_worker import decisions
from kvmesh_worker.decisions import Offer
from kvmesh_worker.meter import Pace
from kvmesh_worker.store.tree import ChunkTree


@dataclass(frozen=True)
class Fleet:
    workers: int
    slots: int
    speeds: Speeds
    # Bytes of disk at each worker.
    quota: float = math.inf


@dataclass
class Outcome:
    first_token_seconds: list[float] = field(default_factory=list)
    reused_tokens: int = 0
    moved_bytes: int = 0
    stored_bytes: int = 0


def quota_for(trace: list[Request], speeds: Speeds, share: float) -> float:
    """That share of the bytes of the trace's distinct state."""
    return share * distinct_tokens(trace) * speeds.token_bytes


def stretch_for(trace: list[Request], fleet: Fleet, load: float) -> float:
    """The factor on the trace's times at which engines that reused all they could would be busy for that share."""
    rates = fleet.speeds.rates([])
    work = sum(rates.compute(r.reusable, r.prompt_tokens) + r.reply_tokens * rates.decode for r in trace)
    # The middle half sets the pace, since a few stragglers can make a trace several times as long.
    early, late = np.quantile([request.at for request in trace], [0.25, 0.75])
    return float(work / (fleet.workers * load) / (2 * (late - early))) if late > early else 1.0


def pause(request: Request, origin: float, stretch: float) -> float:
    """Until the request is sent: from the end of its previous turn's reply, or else from the start."""
    return stretch * (request.at - (request.follows.at if request.follows else origin))


class Replay:
    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        ids = [str(number) for number in range(fleet.workers)]
        self._rates, self._route = fleet.speeds.rates(ids), policy.route
        self.workers = [Worker(id, self._rates, fleet.slots, ChunkTree(policy.eviction()), fleet.quota) for id in ids]
        self._now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()
        self._later_turns: defaultdict[Request | None, list[tuple[float, Request]]] = defaultdict(list)
        self._reply = Pace(100, 0.1, 0.1)
        # Requests in queues that have not waited for state, oldest first.
        self._movable: dict[Run, Worker] = {}
        self._outcome = Outcome()

    def run(self, trace: list[Request], stretch: float) -> Outcome:
        for request in trace:
            self._later_turns[request.follows].append((pause(request, trace[0].at, stretch), request))
        self._release(None)
        while self._events:
            self._now, _, action = heapq.heappop(self._events)
            action()
        self._outcome.stored_bytes = sum(worker.tree.disk_bytes for worker in self.workers)
        return self._outcome

    def _at(self, time: float, action: Callable[..., None], *arguments: object) -> None:
        bound: Callable[[], None] = partial(action, *arguments)
        heapq.heappush(self._events, (time, next(self._numbers), bound))

    def _release(self, answered: Request | None) -> None:
        for seconds, request in self._later_turns.pop(answered, ()):
            self._at(self._now + seconds, self._arrive, request)

    def _facts(self, worker: Worker, run: Run) -> WorkerFacts:
        return worker.facts(run, self._now, self._reply.seconds)

    def _look_up(self, run: Run) -> list[WorkerFacts]:
        seconds = self._reply.seconds
        facts = [worker.facts(run, self._now, seconds) for worker in self.workers]
        run.holders, run.looked_up = heapq.nlargest(placement.MOST_SOURCES, facts, key=WorkerFacts.reach), self._now
        return facts

    def _arrive(self, request: Request) -> None:
        run = Run(request, self._now)
        if self._route:
            worker = self._route(self.workers, run)
        else:
            facts = self._look_up(run)
            worker = self.workers[int(placement.place(facts, facts, run.length)[0].worker)]
            self._movable[run] = worker
        worker.last_arrival = next(self._numbers)
        self._enqueue(worker, run)

    def _enqueue(self, worker: Worker, run: Run) -> None:
        worker.queue.append(run)
        worker.queue.sort(key=lambda each: each.arrived)
        self._serve(worker)

    def _serve(self, worker: Worker) -> None:
        while worker.queue and worker.has_free_slot:
            run = worker.queue.pop(0)
            self._movable.pop(run, None)
            stored = worker.tree.match(NAMESPACE, run.wanted).length
            slot = worker.choose(run, stored, self._now)
            if offer := self._best_offer(worker, run, slot.held.usable(NAMESPACE, run.wanted), stored):
                run.tried.add(offer.peer)
                worker.sharing += 1
                self._at(self._now + offer.seconds, self._obtain, worker, run, offer)
            else:
                worker.start(run, slot, stored, self._now)
                self._at(run.end, self._finish, worker, run)

    def _best_offer(self, worker: Worker, run: Run, resident: int, stored: int) -> Offer | None:
        offers, have = [replace(offer, peer="") for offer in worker.offers(run, self._now)], max(resident, stored)
        if not self._route:
            if run.looked_up != self._now and not run.tried:
                self._look_up(run)
            # The index knows whole chunks only, so whoever has as many may have more of the next one.
            for holder in run.holders:
                if holder.id not in (worker.id, *run.tried) and holder.reach() >= have - have % CHUNK_TOKENS:
                    peer = self.workers[int(holder.id)]
                    offers.append(Offer(peer.tree.match(NAMESPACE, run.wanted).length, peer=peer.id))
                    offers += peer.offers(run, self._now)
        gains = {
            each: decisions.gain(each, resident, stored, self._rates) for each in offers if each.peer not in run.tried
        }
        best = max(gains, key=gains.__getitem__, default=None)
        return best if best and gains[best] > 0 else None

    def _obtain(self, worker: Worker, run: Run, offer: Offer) -> None:
        holder = self.workers[int(offer.peer)] if offer.peer else worker
        if offer.seconds:
            holder.share(run, self._now)
        size = worker.fetch(holder, run, self._now) if offer.peer else 0
        self._outcome.moved_bytes += size
        self._at(self._now + size / self._rates.links[holder.id], self._resume, worker, run)

    def _resume(self, worker: Worker, run: Run) -> None:
        worker.sharing -= 1
        self._enqueue(worker, run)

    def _finish(self, worker: Worker, run: Run) -> None:
        if run.end > self._now:
            self._at(run.end, self._finish, worker, run)
            return
        worker.finish(run, self._now)
        self._reply.add(1, run.end - run.first_token)
        self._outcome.first_token_seconds.append(run.first_token - run.arrived)
        self._outcome.reused_tokens += run.reused
        self._release(run.request)
        self._serve(worker)
        self._attract(worker)

    def _attract(self, free: Worker) -> None:
        """A queued request moves to a slot that has come free, if placement prefers that."""
        for run, current in list(self._movable.items()):
            if free.load >= len(free.slots):
                return
            options = [self._facts(current, run), self._facts(free, run)]
            if placement.place(options, run.holders, run.length)[0].worker == free.id:
                current.queue.remove(run)
                self._enqueue(free, run)
