"""Prometheus metrics as they travel from the indexer and the workers to a router's /metrics."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Metric

from kvmesh.v1.indexer_pb2 import Metrics

SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


def pack(registry: CollectorRegistry, **labels: str) -> Metrics:
    """`labels` tell this process's samples from those of the others of its kind."""
    packed = Metrics()
    for metric in registry.collect():
        family = packed.families.add(name=metric.name, help=metric.documentation, type=metric.type)
        for sample in metric.samples:
            if sample.name != f"{metric.name}_created":
                family.samples.add(name=sample.name, labels=sample.labels | labels, value=sample.value)
    return packed


class Merged:
    """A collector in which each family appears once, with the samples of every process."""

    def __init__(self, processes: Iterable[Metrics]) -> None:
        self._families = [family for each in processes for family in each.families]

    def collect(self) -> Iterator[Metric]:
        metrics: dict[str, Metric] = {}
        for family in self._families:
            metric = metrics.setdefault(family.name, Metric(family.name, family.help, family.type))
            for sample in family.samples:
                metric.add_sample(sample.name, dict(sample.labels), sample.value)
        return iter(metrics.values())
