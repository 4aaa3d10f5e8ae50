"""The workers as this router sees them. The indexer says who exists; each worker reports its own status."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import grpc
import structlog
from cachetools import LRUCache

from kvmesh import rpc
from kvmesh.cost import Rates
from kvmesh.errors import NotFound, Unavailable
from kvmesh.prefix import Name, Tokens, chunk_names, scoped
from kvmesh.tasks import Background, Notifier
from kvmesh.trust import Trust
from kvmesh.v1 import indexer_pb2
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.indexer_pb2 import Holdings
from kvmesh.v1.indexer_pb2_grpc import IndexerStub
from kvmesh.v1.worker_pb2_grpc import WorkerStub
from kvmesh_router.placement import WorkerFacts
from kvmesh_router.task import Scope
from kvmesh_router.transcript import Transcript

log = structlog.get_logger()

# A worker that has vanished may be restarting, so for this long its model's requests wait for it.
_RESTART_SECONDS = 30
# And for this long they are not given to the only model that is left.
_MODEL_MEMORY_SECONDS = 600
_MOST_DEPARTED = 100
_MOST_TURNS = 10_000
# The probes of like engines differ by less.
_CLEARLY_FASTER = 3


@dataclass(eq=False)
class Sent:
    """A request of ours that has not begun to answer."""

    scope: Scope
    tokens: Tokens = field(default_factory=Tokens)
    compute_seconds: float = 0
    # When its first token is expected.
    answers_at: float = 0
    # Whether the worker's status includes it yet.
    counted: bool = False


class Ran(NamedTuple):
    """Where a turn ran, and the length of its prompt."""

    worker: str
    tokens: int


class Link:
    def __init__(self, member: indexer_pb2.Member, trust: Trust) -> None:
        self.id, self.address = member.id, member.address
        self.channel = rpc.open_channel(member.address, trust)
        self.stub = WorkerStub(self.channel)
        self.status = pb.Status(worker=member)
        self.connected = False
        self.sent: list[Sent] = []
        # After a failed call it is left alone until then, in case its status has yet to show the failure.
        self.avoid_until = 0.0

    @property
    def ready(self) -> bool:
        return self.connected and self.status.state == pb.STATE_READY

    @property
    def usable(self) -> bool:
        return self.ready and time.monotonic() >= self.avoid_until

    @property
    def at_once(self) -> int:
        return 1 if self.status.serial else len(self.status.slots)

    @property
    def keeps_conversations(self) -> bool:
        """Whether it is a subprocess engine that cannot hand its state over."""
        return self.status.serial and not self.status.storage

    @property
    def conversations(self) -> int:
        held = sum(bool(slot.tokens or slot.busy) for slot in self.status.slots)
        return held + self.status.queued + sum(not sent.counted for sent in self.sent)

    @property
    def free_slots(self) -> int:
        """Negative by the number of requests that wait."""
        idle = self.at_once - sum(slot.busy for slot in self.status.slots)
        return idle - self.status.queued - sum(not sent.counted for sent in self.sent)

    def outdoes(self, other: Link, most_tokens: int) -> bool:
        """Whether a prompt of up to that length may be better off here, although the other holds its conversation."""
        ours, theirs = self.status, other.status
        faster = 0 < _CLEARLY_FASTER * ours.probe_seconds < theirs.probe_seconds
        return faster or theirs.context < min(ours.context, most_tokens + 1)

    def avoid(self) -> None:
        self.avoid_until = time.monotonic() + 0.5

    def update(self, status: pb.Status) -> None:
        if (status.worker.epoch, status.sequence) > (self.status.worker.epoch, self.status.sequence):
            self.status = status

    def facts(self, scope: Scope, tokens: Tokens, holdings: Holdings) -> WorkerFacts:
        status, free = self.status, self.free_slots
        uncounted = [sent for sent in self.sent if not sent.counted]
        shared = (sent.tokens.shared_with(tokens) for sent in self.sent if sent.scope == scope)
        ahead = min(len(uncounted), max(0, 1 - free))
        wait = 0 if free > 0 else status.wait_seconds + ahead * status.service_seconds / max(1, self.at_once)
        # Requests that wait for a prefix have no slot yet, and so the worker's own estimate leaves that wait out.
        unanswered = sorted(sent.answers_at for sent in self.sent if sent.tokens)
        if len(unanswered) >= self.at_once > 0:
            wait = max(wait, unanswered[-self.at_once] - time.monotonic())
        return WorkerFacts(
            id=self.id,
            namespace=status.namespace,
            rates=Rates.from_message(status.rates),
            running=self.at_once - max(0, free),
            wait=wait,
            backlog=status.backlog_seconds + sum(sent.compute_seconds for sent in uncounted),
            displace=min((slot.displace_seconds for slot in status.slots if not slot.busy), default=0),
            stored=holdings.stored,
            resident=holdings.resident,
            computing=max([holdings.computing, *shared]),
            used_bytes=status.store_bytes,
            quota_bytes=status.store_quota_bytes,
        )


class Fleet:
    def __init__(self, indexer: grpc.aio.Channel, trust: Trust) -> None:
        self.links: dict[str, Link] = {}
        # The addresses of the workers that have left `links`, by id, the latest last.
        self.departed: dict[str, str] = {}
        # The turns that this router has relayed and that no other has followed yet.
        self.last_turns = LRUCache[bytes, Ran](_MOST_TURNS)
        self.changed = Notifier()
        self.trust = trust
        self._indexer = IndexerStub(indexer)
        self._indexer_up = False
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._background = Background()
        # For each model, when one of its workers was last in touch.
        self._last_seen: dict[str, float] = {}

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """For a call to one of the fleet's services, on behalf of the current request."""
        return rpc.call_metadata(self.trust)

    def take_previous(self, transcript: Transcript) -> Ran | None:
        """The turn that this one repeats, as when a reply is regenerated, or else the one that it follows."""
        return self.last_turns.pop(transcript.turn, None) or self.last_turns.pop(transcript.predecessor, None)

    async def run(self) -> None:
        try:
            while True:
                await self._discover()
                await asyncio.sleep(0.5 if any(link.ready for link in self.links.values()) else 0.1)
        finally:
            await self._background.cancel()

    async def _discover(self) -> None:
        try:
            request = indexer_pb2.ListWorkersRequest()
            members = (await self._indexer.ListWorkers(request, metadata=self.metadata(), timeout=2)).workers
        except grpc.aio.AioRpcError as error:
            if self._indexer_up or error.code() != grpc.StatusCode.UNAVAILABLE:
                log.warning("going on without the indexer", reason=error.details())
            self._indexer_up = False
            return
        self._indexer_up = True
        addresses = {member.id: member.address for member in members}
        for link in list(self.links.values()):
            # One that the index has lost is kept for as long as it answers.
            if addresses.get(link.id, link.address if link.connected else None) != link.address:
                del self.links[link.id]
                self._watches.pop(link.id).cancel()
                self.departed = dict([*self.departed.items(), (link.id, link.address)][-_MOST_DEPARTED:])
        for member in members:
            if member.id not in self.links:
                self.departed.pop(member.id, None)
                self.links[member.id] = link = Link(member, self.trust)
                self._watches[member.id] = self._background.spawn(self._watch(link))

    async def _watch(self, link: Link) -> None:
        async with link.channel:
            while True:
                try:
                    async for status in link.stub.Watch(pb.WatchRequest(), metadata=self.metadata()):
                        # Another worker may have taken over the address.
                        if status.worker.id != link.id:
                            break
                        link.status = status if not link.connected else link.status
                        link.connected = True
                        link.update(status)
                        self.changed.notify()
                except grpc.aio.AioRpcError as error:
                    if link.connected:
                        log.warning("lost a worker", worker=link.id, reason=error.details())
                finally:
                    if link.connected:
                        self._last_seen[link.status.model] = time.monotonic()
                    link.connected = False
                    self.changed.notify()
                await asyncio.sleep(0.25)

    def models(self) -> list[str]:
        return sorted({link.status.model for link in self.links.values() if link.connected} - {""})

    def _seen_within(self, seconds: float) -> set[str]:
        return {model for model, seen in self._last_seen.items() if model and time.monotonic() - seen < seconds}

    def serving(self, name: str | None) -> tuple[list[Link], bool]:
        """The connected workers of the model with that name, and whether one that can serve it may soon appear."""
        models = self.models() or sorted(self._seen_within(_RESTART_SECONDS))
        if name not in {*models, *self._seen_within(_MODEL_MEMORY_SECONDS)}:
            if len(models) > 1:
                raise NotFound(f"no model is named {name!r}; there are: {', '.join(models)}", param="model")
            name = models[0] if models else ""
        links = [link for link in self.links.values() if link.connected and link.status.model == name]
        coming = any(link.status.state in (pb.STATE_STARTING, pb.STATE_READY) for link in links)
        return links, coming or name in self._seen_within(_RESTART_SECONDS)

    async def usable(self, model: str | None, deadline: float) -> list[Link]:
        """The workers that can take a request for that model, once there is one."""
        while True:
            links, coming = self.serving(model)
            if usable := [link for link in links if link.usable]:
                return usable
            if not coming or time.monotonic() > deadline:
                raise Unavailable("no worker is ready to serve this model")
            await self.changed.wait(0.1)

    async def lookup(self, namespaces: set[Name], scope: Scope, tokens: Tokens) -> dict[str, Holdings] | None:
        """What each worker holds of a prompt; None while the index is out of reach."""
        if not self._indexer_up:
            return None
        holdings: dict[str, Holdings] = {}
        for namespace in namespaces:
            names = chunk_names(scoped(namespace, scope.tenant, scope.salt), tokens)
            request = indexer_pb2.LookupRequest(names=b"".join(names))
            try:
                response = await self._indexer.Lookup(request, metadata=self.metadata(), timeout=0.5)
            except grpc.aio.AioRpcError:
                return None
            holdings |= {candidate.worker.id: candidate.tokens for candidate in response.candidates}
        return holdings
