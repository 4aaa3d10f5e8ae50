"""What happened to one request in a worker: for its caller as it goes, and for explaining its miss afterwards."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from kvmesh import traces
from kvmesh.prefix import Name
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker.engine import Prompt, Request, Usage
from kvmesh_worker.meter import Meter
from kvmesh_worker.slots import Job


@dataclass(repr=False)
class Trail:
    message: pb.GenerateRequest
    request: Request
    namespace: Name
    # None until it is rendered, which it may never be.
    prompt: Prompt | None
    meter: Meter
    tell: Callable[[pb.GenerateEvent], None]
    told: pb.GenerateEvent | None = None
    # None until it has one slot to itself.
    job: Job | None = None
    source: str = "slot"
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    # The most that a slot or a peer offered, or that the store held and was not worth restoring.
    offered: int = 0
    # Whether the reply had reasoning.
    reasoned: bool = False

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            with traces.span(name):
                yield
        finally:
            self.seconds[name] += time.perf_counter() - started

    def queued(self) -> None:
        if not self.told:
            self.told = pb.GenerateEvent(queued=pb.Queued())
            self.tell(self.told)

    def accepted(self, reused: int | None = None) -> None:
        """`reused` tokens are in the request's slot, if it has one."""
        expected = None
        if reused is not None:
            expected = self.outcome(Usage(reused, len(self.prompt.tokens) - reused if self.prompt else 0, 0))
        if expected or not (self.told and self.told.HasField("accepted")):
            self.told = pb.GenerateEvent(accepted=pb.Accepted(expected=expected))
            self.tell(self.told)

    @property
    def expected(self) -> pb.Outcome:
        return self.told.accepted.expected if self.told else pb.Outcome()

    def outcome(self, usage: Usage) -> pb.Outcome:
        moving = sum(self.seconds.get(phase, 0) for phase in ("share", "restore") if self.source != "slot")
        return pb.Outcome(
            source=self.source if usage.reused else "none",
            prompt_tokens=usage.reused + usage.computed,
            reused_tokens=usage.reused,
            generated_tokens=usage.generated,
            saved_seconds=max(0, self.meter.rates.compute(0, usage.reused) - moving),
            reply_seconds=usage.generate_seconds,
            seconds=self.seconds,
            may_have_missed=True,
        )
