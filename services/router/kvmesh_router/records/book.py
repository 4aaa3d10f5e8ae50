"""Writes this router's records in batches, off the requests' path, and reads the whole fleet's."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager, suppress

import grpc

from kvmesh import traces
from kvmesh.errors import NotFound, Unavailable
from kvmesh.tasks import Background, race
from kvmesh.v1 import records_pb2 as pb
from kvmesh.v1.records_pb2_grpc import RecordsStub
from kvmesh.v1.worker_pb2 import ExplainRequest, Explanation
from kvmesh_router.fleet import Fleet
from kvmesh_router.records.tally import Tally
from kvmesh_router.records.visit import Visit

DEFAULT_LIMIT = 100
_MOST_UNSENT = 1000
# Records gather for this long, which also keeps the work away from the next request's first token.
_GATHER_SECONDS = 0.05
# A client that answers at once has sent its next request by then.
_LULL_SECONDS = 0.2
# Without a lull, misses are explained when they are this many or this old, before the workers forget them.
_MOST_DEFERRED, _DEFERRED_SECONDS = 32, 120
_WAITING_PHASES = ("place", "render", "queue", "share", "restore")
_INDEXER_SECONDS = 3
_EXPLAIN_SECONDS = 15
_TRACED_FIELDS = ("id", "status", "model", "worker", "source", "prompt_tokens", "reused_tokens", "generated_tokens")


async def _answer[T](call: Awaitable[T]) -> T:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise Unavailable(f"the records cannot be reached: {error.details()}") from None


def _age(record: pb.RequestRecord) -> float:
    return time.time() - record.time - record.total_seconds


def _settle(kept: pb.KeptRecord, explanation: Explanation | None, *, with_text: bool = False) -> None:
    kept.unexplained = False
    if explanation:
        record, miss = kept.record, kept.record.miss
        miss.CopyFrom(explanation.miss)
        # The worker's figure is an estimate, and cannot be more than the prompt took.
        waited = sum(record.seconds.get(phase, 0) for phase in _WAITING_PHASES)
        miss.seconds = max(0, min(miss.seconds, (record.first_token_seconds or record.total_seconds) - waited))
        if with_text:
            miss.MergeFrom(explanation.private)


class Book:
    """Reading raises Unavailable while the indexer or Redis is down. Writing waits for them to come back."""

    def __init__(self, indexer: grpc.aio.Channel, fleet: Fleet, tally: Tally) -> None:
        self._records = RecordsStub(indexer)
        self._fleet = fleet
        self._tally = tally
        self._added: deque[pb.KeptRecord] = deque(maxlen=_MOST_UNSENT)
        self._amended: deque[pb.KeptRecord] = deque(maxlen=_MOST_UNSENT)
        self._unexplained: deque[pb.KeptRecord] = deque(maxlen=_MOST_UNSENT)
        self._visits: set[Visit] = set()
        self._last_end = 0.0
        self._due, self._missed = asyncio.Event(), asyncio.Event()
        self._writing = asyncio.Lock()
        self._explaining = Background()

    @contextmanager
    def recording(self, route: str, tenant: bytes) -> Iterator[Visit]:
        visit = Visit(route, tenant)
        visit.make_current()
        self._visits.add(visit)
        with traces.span(route, server=True) as describe:
            try:
                with visit.noting_failure():
                    yield visit
            finally:
                self._visits.remove(visit)
                self._last_end = time.monotonic()
                self._add(kept := visit.record())
                describe({f"kvmesh.{field}": getattr(kept.record, field) for field in _TRACED_FIELDS})

    def _add(self, kept: pb.KeptRecord) -> None:
        self._tally.count(kept.record)
        self._added.append(kept)
        if kept.unexplained:
            self._unexplained.append(kept)
            self._missed.set()
        self._due.set()

    async def run(self) -> None:
        try:
            await race(self._keep_writing(), self._keep_explaining())
        finally:
            await self._explaining.cancel()

    async def _keep_writing(self) -> None:
        while True:
            await self._due.wait()
            await asyncio.sleep(_GATHER_SECONDS)
            self._due.clear()
            try:
                await self._write()
            except Unavailable:
                self._due.set()
                await asyncio.sleep(1)

    async def _keep_explaining(self) -> None:
        """Explaining takes CPU from engines, so it goes one miss at a time, and only while no prompt is computed."""
        while True:
            if not (waiting := self._unexplained):
                self._missed.clear()
                await self._missed.wait()
            elif len(waiting) >= _MOST_DEFERRED or _age(waiting[0].record) > _DEFERRED_SECONDS:
                self._start_explaining()
            elif self._in_a_lull():
                await asyncio.wait([self._explaining.spawn(self._amend([waiting.popleft()]))])
            else:
                await asyncio.sleep(_LULL_SECONDS)

    def _in_a_lull(self) -> bool:
        # The workers' backlogs tell of other routers' requests.
        return (
            time.monotonic() >= self._last_end + _LULL_SECONDS
            and all(visit.answering for visit in self._visits)
            and not any(link.connected and link.status.backlog_seconds for link in self._fleet.links.values())
        )

    async def settle(self) -> None:
        """Returns when the misses of all the requests that have ended here are explained and counted."""
        self._start_explaining()
        await self._explaining.join()

    async def close(self) -> None:
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_INDEXER_SECONDS):
                await self._write()
                await self.settle()
                await self._write()

    async def _write(self) -> None:
        async with self._writing:
            added, amended = list(self._added), list(self._amended)
            if not (added or amended):
                return
            request = pb.WriteRecordsRequest(added=added, amended=amended)
            await _answer(
                self._records.WriteRecords(request, metadata=self._fleet.metadata(), timeout=_INDEXER_SECONDS)
            )
            for queue, sent in ((self._added, added), (self._amended, amended)):
                keys = {kept.key for kept in sent}
                while queue and queue[0].key in keys:
                    queue.popleft()

    def _start_explaining(self) -> None:
        if self._unexplained:
            self._explaining.spawn(self._amend(list(self._unexplained)))
            self._unexplained.clear()

    async def _amend(self, records: list[pb.KeptRecord]) -> None:
        explanations = await self._explain(records)
        for kept in records:
            _settle(kept, explanations.get(kept.key))
            if kept.record.HasField("miss"):
                self._tally.count_miss(kept.record.miss)
        self._amended.extend(records)
        self._due.set()

    async def _explain(self, records: Iterable[pb.KeptRecord]) -> dict[bytes, Explanation]:
        """What the workers that served them say. One that has died since says nothing."""
        keys: defaultdict[str, list[bytes]] = defaultdict(list)
        for kept in records:
            keys[kept.record.worker].append(kept.key)

        async def ask(worker: str) -> Iterable[Explanation]:
            if (link := self._fleet.links.get(worker)) and link.connected:
                with suppress(grpc.aio.AioRpcError):
                    request = ExplainRequest(keys=keys[worker])
                    call = link.stub.Explain(request, metadata=self._fleet.metadata(), timeout=_EXPLAIN_SECONDS)
                    return (await call).explanations
            return ()

        return {each.key: each for answer in await asyncio.gather(*map(ask, keys)) for each in answer}

    async def _catch_up(self) -> None:
        """The reader's last request may have gone through another router, which gets the time to write it."""
        await asyncio.gather(self._write(), asyncio.sleep(2 * _GATHER_SECONDS))

    async def read(self, wanted: pb.RecordFilter, limit: int, reader: bytes) -> list[pb.RequestRecord]:
        """Only the records of the tenant `reader` come with the text that differed."""
        await self._catch_up()
        request = pb.ReadRecordsRequest(filter=wanted, limit=limit)
        call = self._records.ReadRecords(request, metadata=self._fleet.metadata(), timeout=_INDEXER_SECONDS)
        records = (await _answer(call)).records
        lacking = [kept for kept in records if kept.unexplained or (kept.tenant == reader and kept.record.miss.cause)]
        explanations = await self._explain(lacking)
        for kept in lacking:
            _settle(kept, explanations.get(kept.key), with_text=kept.tenant == reader)
        return [kept.record for kept in records]

    async def find(self, wanted: pb.RecordFilter, reader: bytes) -> pb.RequestRecord:
        """The latest record that matches. Raises NotFound."""
        if not (records := await self.read(wanted, 1, reader)):
            raise NotFound("there is no record of a request with this id; it may be too old, or still running")
        return records[0]

    async def totals(self) -> pb.Totals:
        await self._catch_up()
        call = self._records.ReadTotals(
            pb.ReadTotalsRequest(), metadata=self._fleet.metadata(), timeout=_INDEXER_SECONDS
        )
        return await _answer(call)

    async def drop(self, *, tenant: bytes | None = None, model: str | None = None) -> int:
        """Deletes the fleet's records that match, and returns how many there were."""
        await self._catch_up()
        wanted = pb.RecordFilter(tenant=tenant, model=model)
        call = self._records.DropRecords(wanted, metadata=self._fleet.metadata(), timeout=_INDEXER_SECONDS)
        return (await _answer(call)).dropped
