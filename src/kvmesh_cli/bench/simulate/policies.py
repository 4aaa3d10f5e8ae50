"""kvmesh, and the simpler ways of routing and evicting that it is compared with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvmesh_cli.bench.simulate.worker import Run, Worker
from kvmesh_worker.store.eviction import EvictionOrder

Route = Callable[[Sequence[Worker], Run], Worker]

# Following a shorter match, such as a system prompt, would send everything to the first worker that had it.
_AFFINITY_SHARE = 0.25


class LeastRecentlyUsed(EvictionOrder):
    def weight(self, turns: int, *, copied: bool) -> float:
        return 1


@dataclass(frozen=True)
class Policy:
    # Without one, requests are placed by kvmesh, and workers fetch from each other.
    route: Route | None = None
    eviction: type[EvictionOrder] = EvictionOrder


def _least_load(workers: Sequence[Worker], run: Run) -> Worker:
    return min(workers, key=lambda worker: (worker.load, worker.last_arrival))


def _affinity(workers: Sequence[Worker], run: Run) -> Worker:
    reach = [max(run.leading(worker.tree.chunks), run.leading(worker.resident)) for worker in workers]
    if (longest := max(reach)) >= _AFFINITY_SHARE * run.length:
        workers = [worker for worker, tokens in zip(workers, reach, strict=True) if tokens == longest]
    return _least_load(workers, run)


def _round_robin(workers: Sequence[Worker], run: Run) -> Worker:
    return min(workers, key=lambda worker: worker.last_arrival)


POLICIES = {
    "kvmesh": Policy(),
    "lru": Policy(eviction=LeastRecentlyUsed),
    "affinity": Policy(_affinity),
    "least-load": Policy(_least_load),
    "round-robin": Policy(_round_robin),
}
