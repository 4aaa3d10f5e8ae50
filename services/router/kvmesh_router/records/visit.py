"""A client's request while it runs, as its record will tell it."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import msgspec

from kvmesh import traces
from kvmesh.errors import ApiError
from kvmesh.logs import current_request_id
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.records_pb2 import KeptRecord, RequestRecord

CLIENT_LEFT = 499

_current: ContextVar[Visit | None] = ContextVar("visit", default=None)


class Progress:
    """What is known so far of one task."""

    def __init__(self, key: bytes, *, first_of_prompt: bool) -> None:
        self.key = key
        self.first_of_prompt = first_of_prompt
        self.model = self.worker = self.placement = ""
        self.place_seconds = 0.0
        # What the worker expects, until it says what happened.
        self.outcome = pb.Outcome()
        self.first_token: float | None = None
        # The latest events of a stream that has not ended.
        self.events = b""

    def note(self, event: pb.GenerateEvent, *, stream: bool) -> None:
        if stream and event.HasField("body"):
            self.first_token, self.events = self.first_token or time.monotonic(), event.body
        elif event.HasField("accepted"):
            self.outcome = event.accepted.expected
        elif event.HasField("refusal"):
            self.outcome = pb.Outcome()
        elif event.HasField("outcome"):
            self.outcome, self.events = event.outcome, b""
            # A reply that comes whole does not show when it began.
            if not self.first_token and self.outcome.generated_tokens:
                self.first_token = time.monotonic() - self.outcome.reply_seconds

    def count_abandoned(self) -> None:
        """A stream that a stop sequence ended has no outcome, but the engine's counts are in each of its events."""
        if b'"timings":{' in (last := self.events.rstrip().rpartition(b"\n\n")[2]):
            timings, outcome = msgspec.json.decode(last.removeprefix(b"data: "))["timings"], self.outcome
            outcome.reused_tokens, outcome.generated_tokens = timings["cache_n"], timings["predicted_n"]
            outcome.prompt_tokens = timings["cache_n"] + timings["prompt_n"]


class Visit:
    def __init__(self, route: str = "", tenant: bytes = b"") -> None:
        # 0 until it is known. A failure sets it first, since a stream's own status is 200 even if it fails.
        self.status = 0
        self.tasks: list[Progress] = []
        self._route = route
        self._tenant = tenant
        self._key = secrets.token_bytes(12)
        self._time, self._arrived = time.time(), time.monotonic()

    @staticmethod
    def current() -> Visit:
        """Outside a request that is recorded, one that nobody reads."""
        return _current.get() or Visit()

    @staticmethod
    def begin_attempt() -> Visit:
        """The current visit, without what an attempt that the engine refused has left in it."""
        visit = Visit.current()
        visit.status, visit.tasks = 0, []
        return visit

    def make_current(self) -> None:
        _current.set(self)

    @property
    def source(self) -> str:
        return self.tasks[0].outcome.source if self.tasks else ""

    @property
    def answering(self) -> bool:
        return bool(self.tasks and self.tasks[-1].first_token)

    def begin_task(self, *, first_of_prompt: bool) -> Progress:
        """Only the first task's miss is explained."""
        self.tasks.append(Progress(b"" if self.tasks else self._key, first_of_prompt=first_of_prompt))
        return self.tasks[-1]

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            # It may be why a task was cancelled, which looked as if the client had left.
            self.status = error.status
            raise
        except asyncio.CancelledError, ConnectionError:
            self.status = self.status or CLIENT_LEFT
            raise

    def record(self) -> KeptRecord:
        record = RequestRecord(id=current_request_id(), time=self._time, route=self._route, status=self.status or 500)
        record.source, record.total_seconds = self.source or "none", time.monotonic() - self._arrived
        for task in self.tasks:
            task.count_abandoned()
            outcome = task.outcome
            record.generated_tokens += outcome.generated_tokens
            # As in `usage`, a prompt counts once however many choices it has.
            if task.first_of_prompt:
                record.prompt_tokens += outcome.prompt_tokens
                record.reused_tokens += outcome.reused_tokens
                record.saved_seconds += outcome.saved_seconds
            for phase, seconds in (("place", task.place_seconds), *outcome.seconds.items()):
                record.seconds[phase] += seconds
        kept = KeptRecord(key=self._key, tenant=self._tenant, record=record, traceparent=traces.traceparent())
        if self.tasks and (first := self.tasks[0]).worker:
            kept.record.model, kept.record.worker, kept.record.placement = first.model, first.worker, first.placement
            kept.unexplained = first.outcome.may_have_missed
            if first.first_token:
                kept.record.first_token_seconds = first.first_token - self._arrived
        return kept
