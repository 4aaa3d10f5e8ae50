"""A worker's Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from kvmesh import metrics
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.indexer_pb2 import Metrics

_GAUGES: dict[str, tuple[str, Callable[[pb.Status], float]]] = {
    "ready": ("Whether it takes requests.", lambda status: status.state == pb.STATE_READY),
    "slots": ("Slots of the engine.", lambda status: len(status.slots)),
    "busy_slots": ("Slots with a request.", lambda status: sum(slot.busy for slot in status.slots)),
    "queued": ("Requests that wait for a slot or a prefix.", lambda status: status.queued),
    "slot_tokens": ("Tokens in slots.", lambda status: sum(slot.tokens for slot in status.slots)),
    "unsaved_tokens": ("Those not yet stored.", lambda status: sum(slot.unsaved_tokens for slot in status.slots)),
    "store_bytes": ("The size of the chunk store.", lambda status: status.store_bytes),
    "store_quota_bytes": ("The most that it may be.", lambda status: status.store_quota_bytes),
    "memory_bytes": ("Resident in the worker and its engine.", lambda status: status.memory_bytes),
}


class Tally:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.engine_starts = Counter(
            "kvmesh_worker_engine_starts", "Times that an engine got ready.", registry=registry
        )
        self.fetched_bytes = Counter("kvmesh_worker_fetched_bytes", "Chunks received from peers.", registry=registry)
        self._requests = Counter(
            "kvmesh_worker_requests", "Requests, by how they ended.", ["result"], registry=registry
        )
        self._phases = Histogram(
            "kvmesh_worker_phase_seconds",
            "Of the requests that were served.",
            ["phase"],
            registry=registry,
            buckets=metrics.SECONDS_BUCKETS,
        )
        self._gauges = [
            (Gauge(f"kvmesh_worker_{name}", meaning, registry=registry), read)
            for name, (meaning, read) in _GAUGES.items()
        ]

    def count(self, result: str, outcome: pb.Outcome | None = None) -> None:
        self._requests.labels(result).inc()
        for phase, seconds in outcome.seconds.items() if outcome else ():
            self._phases.labels(phase).observe(seconds)

    def packed(self, status: pb.Status) -> Metrics:
        for gauge, read in self._gauges:
            gauge.set(read(status))
        return metrics.pack(self._registry, worker=status.worker.id)
