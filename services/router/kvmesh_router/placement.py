"""Which worker gets a request: the one with the least wait + fetch + restore + compute, plus what it displaces."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvmesh.cost import ENGINE_TIME_PRICE, Rates

# A worker asks only the peers that hold most, and weighing every holder for every worker would be quadratic.
MOST_SOURCES = 8


@dataclass(frozen=True)
class WorkerFacts:
    id: str
    # Workers can exchange state if this is equal.
    namespace: bytes
    rates: Rates
    # Requests in its slots.
    running: int = 0
    # Seconds until a slot is free, until the prompts in its slots are computed, and to save the slot that is taken.
    wait: float = 0
    backlog: float = 0
    displace: float = 0
    # Leading tokens of the prompt that it holds.
    stored: int = 0
    resident: int = 0
    computing: int = 0
    # Of its store.
    used_bytes: int = 0
    quota_bytes: float = math.inf

    def reach(self) -> int:
        return max(self.stored, self.resident, self.computing)


@dataclass(frozen=True)
class Estimate:
    worker: str
    seconds: float
    wait: float
    # The part of `seconds` in which the engine computes this prompt.
    compute: float


def _sources(fleet: Sequence[WorkerFacts]) -> dict[bytes, list[WorkerFacts]]:
    """For each namespace, the workers that hold most of the prompt: in any form, and ready in their stores."""
    holders = defaultdict(list)
    for worker in fleet:
        if worker.stored or worker.resident or worker.computing:
            holders[worker.namespace].append(worker)
    sources = {}
    for namespace, group in holders.items():
        furthest = heapq.nlargest(MOST_SOURCES, group, key=WorkerFacts.reach)
        fullest = max(group, key=lambda w: w.stored)
        sources[namespace] = furthest if fullest in furthest else [*furthest, fullest]
    return sources


def _starts(worker: WorkerFacts, sources: Sequence[WorkerFacts]) -> Iterator[tuple[int, float, float]]:
    """Each state that the worker could start from: (tokens, seconds until it exists, seconds to move it in)."""
    rates = worker.rates
    yield worker.resident, 0, 0
    if not (rates.token_bytes or rates.fixed_bytes):
        return
    if worker.stored > worker.resident:
        yield worker.stored, 0, worker.stored * rates.restore
    have = max(worker.stored, worker.resident)
    for holder in (worker, *sources):
        if holder.stored > have:
            yield holder.stored, 0, _moving(worker, holder, holder.stored)
        if holder.resident > have and holder.resident > holder.stored:
            yield holder.resident, 0, _moving(worker, holder, holder.resident)
        if holder.computing > have and holder.computing > holder.stored:
            yield holder.computing, holder.backlog, _moving(worker, holder, holder.computing)


def _moving(worker: WorkerFacts, holder: WorkerFacts, tokens: int) -> float:
    seconds = tokens * (worker.rates.restore + (holder.rates.save if tokens > holder.stored else 0))
    return seconds if holder.id == worker.id else seconds + worker.rates.fetch(holder.id, tokens - worker.stored)


def _evicting(worker: WorkerFacts, prompt_tokens: int) -> float:
    """Seconds to compute again what the prompt pushes out of the store, times the chance that it is wanted.

    The more of a store goes at once, the more recent that is, so the chance is taken to be its share of the store.
    """
    added = (prompt_tokens - worker.reach()) * worker.rates.token_bytes
    evicted = min(added, worker.used_bytes, worker.used_bytes + added - worker.quota_bytes)
    if evicted <= 0:
        return 0
    return evicted / worker.used_bytes * worker.rates.compute(0, int(evicted / worker.rates.token_bytes))


def _estimate(worker: WorkerFacts, sources: Sequence[WorkerFacts], prompt_tokens: int) -> Estimate:
    free, soonest = max(worker.wait, worker.backlog), dict[int, float]()
    for tokens, ready, moving in _starts(worker, sources):
        displace = 0 if tokens and tokens == worker.resident and not moving else worker.displace
        soonest[tokens] = min(soonest.get(tokens, math.inf), max(free, ready) + moving + displace)
    options = []
    for tokens, start in soonest.items():
        compute = worker.rates.compute(min(tokens, prompt_tokens - 1), prompt_tokens)
        # Computing holds up the requests that run beside it, and each of them takes its share of every batch.
        crowding = ENGINE_TIME_PRICE * compute * (1 + worker.running) + worker.running * worker.rates.decode
        options.append((start + compute + crowding, compute))
    seconds, compute = min(options)
    return Estimate(worker.id, seconds + _evicting(worker, prompt_tokens), worker.wait, compute)


def place(candidates: Sequence[WorkerFacts], fleet: Sequence[WorkerFacts], prompt_tokens: int) -> list[Estimate]:
    """The candidates, best first. The rest of the `fleet` takes no requests, but can be fetched from."""
    sources = _sources(fleet)
    estimates = (_estimate(worker, sources.get(worker.namespace, ()), prompt_tokens) for worker in candidates)
    return sorted(estimates, key=lambda each: each.seconds)


def longest_wait(ranking: Sequence[Estimate]) -> float | None:
    """The wait at the best worker beyond which the next one is better."""
    return ranking[0].wait + ranking[1].seconds - ranking[0].seconds if len(ranking) > 1 else None
