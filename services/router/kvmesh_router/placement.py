"""Which worker gets a request: the one with the least wait + fetch + restore + compute, plus what it displaces."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvmesh.cost import ENGINE_TIME_PRICE, Rates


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


@dataclass(frozen=True)
class Estimate:
    worker: str
    seconds: float
    wait: float
    # The part of `seconds` in which the engine computes this prompt.
    compute: float


def _starts(worker: WorkerFacts, holders: Sequence[WorkerFacts]) -> Iterator[tuple[int, float, float]]:
    """Each state that the worker could start from: (tokens, seconds until it exists, seconds to move it in)."""
    rates = worker.rates
    yield worker.resident, 0, 0
    for holder in holders if rates.token_bytes or rates.fixed_bytes else ():
        if holder.namespace != worker.namespace:
            continue
        for tokens, ready in ((holder.stored, 0.0), (holder.resident, 0.0), (holder.computing, holder.backlog)):
            moving = tokens * (rates.restore + (holder.rates.save if tokens > holder.stored else 0))
            if holder.id != worker.id:
                moving += rates.fetch(holder.id, max(0, tokens - worker.stored))
            yield tokens, ready, moving


def estimate(worker: WorkerFacts, holders: Sequence[WorkerFacts], prompt_tokens: int) -> Estimate:
    def starting_from(tokens: int, ready: float, moving: float) -> Estimate:
        compute = worker.rates.compute(min(tokens, prompt_tokens - 1), prompt_tokens)
        # Computing holds up the requests that run beside it, and each of them takes its share of every batch.
        crowding = ENGINE_TIME_PRICE * compute * (1 + worker.running) + worker.running * worker.rates.decode
        displace = 0 if tokens and tokens == worker.resident and not moving else worker.displace
        seconds = max(worker.wait, worker.backlog, ready) + moving + compute + crowding + displace
        return Estimate(worker.id, seconds, worker.wait, compute)

    return min((starting_from(*start) for start in _starts(worker, holders)), key=lambda option: option.seconds)


def place(candidates: Sequence[WorkerFacts], fleet: Sequence[WorkerFacts], prompt_tokens: int) -> list[Estimate]:
    """The candidates, best first. The rest of the `fleet` takes no requests, but can be fetched from."""
    holders = [worker for worker in fleet if worker.stored or worker.resident or worker.computing]
    return sorted((estimate(worker, holders, prompt_tokens) for worker in candidates), key=lambda each: each.seconds)


def longest_wait(ranking: Sequence[Estimate]) -> float | None:
    """The wait at the best worker beyond which the next one is better."""
    return ranking[0].wait + ranking[1].seconds - ranking[0].seconds if len(ranking) > 1 else None
