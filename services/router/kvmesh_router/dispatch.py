"""One task's way through the router: render, look up, place, relay, and place again if need be."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

import grpc
import structlog

from kvmesh.errors import BadGateway, EngineRefusal, Unavailable
from kvmesh.prefix import Tokens
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.indexer_pb2 import Holdings
from kvmesh_router import placement
from kvmesh_router.fleet import Fleet, Link, Ran, Sent
from kvmesh_router.placement import WorkerFacts
from kvmesh_router.records.visit import Progress
from kvmesh_router.task import Task

log = structlog.get_logger()

Call = grpc.aio.UnaryStreamCall[pb.GenerateRequest, pb.GenerateEvent]
Emit = Callable[[bytes], Awaitable[None]]

# A request that kills engines must not kill them all.
MOST_FAILURES = 4
# After that many Busy answers a request queues wherever it is sent.
_MOST_BUSY = 3
_RESIDENT = "It had the previous turn in a slot."
_HOME = "It ran the previous turn, and was idle."
_UNINDEXED = "It ran the previous turn, and the index was out of reach."
_ONLY = "It was the only worker that could take the request."
_EMPTIEST = "Its engine held the fewest conversations."
_MOVED = "Its slot came free while the request queued elsewhere."


def _reason(ranking: list[placement.Estimate], chosen: WorkerFacts) -> str:
    if len(ranking) == 1:
        return _ONLY
    held = max(chosen.stored, chosen.resident, chosen.computing)
    holding = f"held {held:,} tokens of the prompt and " if held else ""
    return f"It {holding}was expected to take {ranking[0].seconds:.2f} s, the next best {ranking[1].seconds:.2f} s."


class Dispatch:
    def __init__(self, fleet: Fleet, task: Task, emit: Emit, queue_seconds: float, progress: Progress) -> None:
        """`emit` gets a stream's events as they come, or the whole reply once it is complete."""
        self._fleet = fleet
        self._task = task
        self._emit = emit
        self._progress = progress
        self._arrived = time.monotonic()
        self._deadline = self._arrived + queue_seconds
        self._rendering: pb.Rendering | None = None
        self._renderer = b""
        self._tokens = Tokens()
        # None if the index did not answer.
        self._holdings: dict[str, Holdings] | None = {}
        self._full: set[str] = set()
        self._busy = 0
        self._answering = False
        # A worker with a free slot, for which the request has left a queue.
        self._moving_to: Link | None = None
        self._previous = fleet.take_previous(task.transcript) if task.transcript else None

    async def run(self) -> tuple[str, pb.Outcome]:
        """Returns the worker's id and its account. Raises ApiError."""
        failures, task, scope = 0, self._task, self._task.scope
        while True:
            candidates = await self._candidates()
            link = min(candidates, key=lambda link: (link.status.backlog_seconds, -link.free_slots))
            try:
                message = pb.GenerateRequest(
                    endpoint=task.endpoint, body=task.body, tenant=scope.tenant, salt=scope.salt, warm=task.warm
                )
                message.previous_tokens = self._previous.tokens if self._previous else 0
                resident, sent = self._resident(candidates, message), Sent(scope)
                if resident or len(candidates) == 1:
                    link = resident or link
                    self._progress.placement = _RESIDENT if resident else _ONLY
                elif all(link.keeps_conversations for link in candidates):
                    # The conversation will stay there. Chance spreads the evictions once all are full.
                    link = min(candidates, key=lambda link: (link.conversations, -link.free_slots, random.random()))
                    self._progress.placement = _EMPTIEST
                elif home := self._idle_home(candidates):
                    link, message.max_wait_seconds, self._progress.placement = home, 0, _HOME
                else:
                    await self._locate(link)
                    if not (candidates := [link for link in candidates if link.usable]):
                        continue
                    link, sent = self._place(candidates, message)
                if outcome := await self._generate(link, message, sent):
                    if task.transcript:
                        self._fleet.last_turns[task.transcript.turn] = Ran(link.id, outcome.prompt_tokens)
                    return link.id, outcome
            except grpc.aio.AioRpcError as error:
                log.warning("a worker failed", worker=link.id, reason=error.details(), answering=self._answering)
                link.avoid()
                failures += 1
                if self._answering or failures == MOST_FAILURES:
                    raise BadGateway(f"worker {link.id} failed: {error.details()}") from None

    async def _candidates(self) -> list[Link]:
        usable = await self._fleet.usable(self._task.model, self._deadline)
        if candidates := [link for link in usable if link.id not in self._full]:
            return candidates
        raise Unavailable("every worker's queue is full")

    def _resident(self, candidates: list[Link], message: pb.GenerateRequest) -> Link | None:
        """The worker that has the previous turn in a slot and can go on at once, which no other could beat."""
        if not (transcript := self._task.transcript):
            return None
        message.turn = transcript.turn
        slots = [(link, slot) for link in candidates for slot in link.status.slots if slot.turn]
        lengths = [transcript.follows(slot.turn, any_length=link.keeps_conversations) for link, slot in slots]
        if not any(lengths):
            return None
        link, slot = slots[lengths.index(max(lengths))]
        if len(candidates) > 1 and not link.keeps_conversations:
            unhindered = link.status.backlog_seconds <= slot.tokens * link.status.rates.restore
            if slot.busy or link.free_slots < 1 or not (unhindered and self._may_stay(link, slot.tokens, candidates)):
                return None
            message.max_wait_seconds = 0
        message.previous_turn = slot.turn
        return link

    @property
    def _home(self) -> Link | None:
        """The worker that ran the previous turn."""
        return self._fleet.links.get(self._previous.worker) if self._previous else None

    def _idle_home(self, candidates: list[Link]) -> Link | None:
        """The worker of the previous turn, if it is idle. It can fetch whatever it has lost since."""
        previous, home, transcript = self._previous, self._home, self._task.transcript
        if not (previous and home and transcript and transcript.adds_little):
            return None
        idle = home in candidates and home.status.storage and home.free_slots == home.at_once
        return home if idle and self._may_stay(home, previous.tokens, candidates) else None

    def _may_stay(self, home: Link, tokens: int, candidates: list[Link]) -> bool:
        """Whether a turn can go where `tokens` of its conversation are, without being rendered and placed."""
        assert self._task.transcript
        # No token is shorter than a byte.
        most = tokens + self._task.transcript.most_new_bytes
        return not (self._busy or self._moving_to or any(link.outdoes(home, most) for link in candidates))

    async def _locate(self, renderer: Link) -> None:
        if not self._task.renderable:
            return
        if not self._rendering:
            response = await renderer.stub.Render(self._task.render_request(), metadata=self._fleet.metadata())
            if response.HasField("refusal"):
                raise EngineRefusal(response.refusal.status, response.refusal.body)
            self._rendering, self._renderer = response.rendering, renderer.status.renderer
            self._tokens = Tokens(response.rendering.tokens)
        if not self._moving_to:
            links, _ = self._fleet.serving(self._task.model)
            namespaces = {link.status.namespace for link in links}
            self._holdings = await self._fleet.lookup(namespaces, self._task.scope, self._tokens)

    def _facts(self) -> dict[Link, WorkerFacts]:
        links, holdings = (link for link in self._fleet.links.values() if link.connected), self._holdings or {}
        if self._holdings is None and (previous := self._previous):
            holdings = {previous.worker: Holdings(resident=min(previous.tokens, len(self._tokens)))}
        return {link: link.facts(self._task.scope, self._tokens, holdings.get(link.id, Holdings())) for link in links}

    def _rank(self, options: list[WorkerFacts], facts: dict[Link, WorkerFacts]) -> list[placement.Estimate]:
        # Without the index, workers fetch nothing from each other.
        return placement.place(options, [] if self._holdings is None else [*facts.values()], len(self._tokens))

    def _fitting(self, candidates: list[Link]) -> list[Link]:
        """If the prompt fits nowhere, the worker with the longest context says so."""
        fitting = [link for link in candidates if link.status.context > len(self._tokens)]
        return fitting or [max(candidates, key=lambda link: link.status.context)]

    def _place(self, candidates: list[Link], message: pb.GenerateRequest) -> tuple[Link, Sent]:
        facts, candidates = self._facts(), self._fitting(candidates)
        given = self._moving_to or (self._home if self._holdings is None else None)
        ranking = self._rank([facts[link] for link in ([given] if given in candidates else candidates)], facts)
        link = self._fleet.links[ranking[0].worker]
        reason = _MOVED if self._moving_to else _UNINDEXED
        self._progress.placement = reason if link is given else _reason(ranking, facts[link])
        if (wait := placement.longest_wait(ranking)) is not None and self._busy < _MOST_BUSY:
            message.max_wait_seconds = wait
        return link, Sent(self._task.scope, self._tokens, ranking[0].compute, time.monotonic() + ranking[0].seconds)

    async def _generate(self, link: Link, message: pb.GenerateRequest, sent: Sent) -> pb.Outcome | None:
        """None if the request has to be placed again."""
        if self._rendering and link.status.renderer == self._renderer:
            message.rendering.CopyFrom(self._rendering)
        message.waited_seconds, self._moving_to = time.monotonic() - self._arrived, None
        progress = self._progress
        progress.worker, progress.model, progress.outcome = link.id, link.status.model, pb.Outcome()
        progress.place_seconds, message.key = message.waited_seconds, progress.key
        call = link.stub.Generate(message, metadata=self._fleet.metadata())
        link.sent.append(sent)
        try:
            return await self._relay(link, call, sent)
        finally:
            call.cancel()
            with suppress(ValueError):
                link.sent.remove(sent)

    async def _relay(self, link: Link, call: Call, sent: Sent) -> pb.Outcome | None:
        whole, event = b"", await call.read()
        while isinstance(event, pb.GenerateEvent):
            kind = event.WhichOneof("event")
            self._progress.note(event, stream=self._task.stream)
            if kind == "body" and self._task.stream:
                self._answering, sent.tokens = True, Tokens()
                await self._emit(event.body)
            elif kind == "body":
                whole += event.body
            else:
                link.update(event.status)
                sent.counted = True
            if kind == "outcome":
                if whole:
                    await self._emit(whole)
                return event.outcome
            if kind == "refusal":
                raise EngineRefusal(event.refusal.status, event.refusal.body)
            if kind == "busy":
                self._busy += 1
                self._full |= {link.id} if event.busy.full else set()
                return None
            next_event = await (self._read_while_queued(link, call, sent) if kind == "queued" else call.read())
            if next_event is None:
                return None
            event = next_event
        raise BadGateway(f"worker {link.id} ended its reply early")

    async def _read_while_queued(self, link: Link, call: Call, sent: Sent) -> object:
        """The next event, or None if a slot that has come free elsewhere is the better place."""
        since, expected, sent.tokens = time.monotonic(), link.status.wait_seconds, Tokens()
        reading = asyncio.ensure_future(call.read())
        reading.add_done_callback(lambda _: self._fleet.changed.notify())
        try:
            while not reading.done():
                waited = time.monotonic() - since
                # The longer it has waited, the less the first estimate can be trusted.
                self._moving_to = self._better_than(link, max(expected - waited, waited))
                if self._moving_to:
                    return None
                await self._fleet.changed.wait(0.1)
            return reading.result()
        finally:
            reading.cancel()

    def _better_than(self, current: Link, wait: float) -> Link | None:
        links = (link for link in self._fleet.links.values() if link.status.model == current.status.model)
        free = [link for link in links if link is not current and link.usable and link.free_slots > 0]
        free = [link for link in free if link.status.context > len(self._tokens)]
        if not (free and current.connected) or current.keeps_conversations:
            return None
        facts = self._facts()
        options = [replace(facts[current], wait=wait), *(facts[link] for link in free)]
        best = self._rank(options, facts)[0].worker
        return None if best == current.id else self._fleet.links[best]
