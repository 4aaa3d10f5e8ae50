"""The indexer's Prometheus metrics."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from kvmesh import metrics
from kvmesh.v1.indexer_pb2 import Metrics


class Tally:
    def __init__(self, port: int) -> None:
        self._name = f"{socket.gethostname()}:{port}"
        self._registry = registry = CollectorRegistry()
        self.redis_up = Gauge("kvmesh_indexer_redis_up", "Whether Redis answers.", registry=registry)
        self.workers = Gauge("kvmesh_indexer_workers", "Workers that hold a lease.", registry=registry)
        self._failures = Counter("kvmesh_indexer_failures", "Calls that failed.", ["method"], registry=registry)
        self._seconds = Histogram(
            "kvmesh_indexer_call_seconds", "Calls.", ["method"], registry=registry, buckets=metrics.SECONDS_BUCKETS
        )

    @contextmanager
    def call(self, method: str) -> Iterator[None]:
        with self._seconds.labels(method).time(), self._failures.labels(method).count_exceptions():
            yield

    def packed(self) -> Metrics:
        return metrics.pack(self._registry, indexer=self._name)
