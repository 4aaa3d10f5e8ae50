"""The router's own metrics, counted from its records."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvmesh.metrics import SECONDS_BUCKETS
from kvmesh.v1.records_pb2 import Miss, RequestRecord
from kvmesh_router.records.visit import CLIENT_LEFT


class Tally:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        # For the JSON form of /metrics.
        self.requests = self.errors = self.generated_tokens = 0
        self.answering_seconds = 0.0

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"kvmesh_{name}", meaning, labels, registry=self.registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"kvmesh_{name}", meaning, labels, registry=self.registry, buckets=SECONDS_BUCKETS)

        self._requests = counter("requests", "Requests for a model; 499 if the client left.", "route", "status")
        self._prompt = counter("prompt_tokens", "Prompt tokens, reused or not.", "model")
        self._reused = counter("reused_tokens", "Prompt tokens that were not computed again.", "model", "source")
        self._generated = counter("generated_tokens", "Tokens of replies.", "model")
        self._saved = counter("saved_seconds", "An estimate of the time that reuse has saved.", "model")
        self._misses = counter("misses", "Requests that missed the cache.", "reason", "cause")
        self._missed = counter("missed_tokens", "Prompt tokens that misses have cost.", "reason", "cause")
        self._first_token = histogram("first_token_seconds", "From arrival to the first token.", "model", "source")
        self._duration = histogram("request_seconds", "From arrival to the end of the reply.", "model")

    def count(self, record: RequestRecord) -> None:
        self.requests += 1
        self.errors += record.status >= 400 and record.status != CLIENT_LEFT
        self._requests.labels(record.route, record.status).inc()
        if not record.HasField("first_token_seconds") and record.status != 200:
            return
        self.generated_tokens += record.generated_tokens
        self.answering_seconds += record.total_seconds if record.generated_tokens else 0
        self._prompt.labels(record.model).inc(record.prompt_tokens)
        self._reused.labels(record.model, record.source).inc(record.reused_tokens)
        self._generated.labels(record.model).inc(record.generated_tokens)
        self._saved.labels(record.model).inc(record.saved_seconds)
        self._duration.labels(record.model).observe(record.total_seconds)
        if record.HasField("first_token_seconds"):
            self._first_token.labels(record.model, record.source).observe(record.first_token_seconds)

    def count_miss(self, miss: Miss) -> None:
        self._misses.labels(miss.reason, miss.cause).inc()
        self._missed.labels(miss.reason, miss.cause).inc(miss.tokens)
