"""A worker's life: it keeps an engine running, reports its status, and drains."""

import asyncio
import itertools
import os
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress

import grpc
import psutil
import structlog

from kvmesh.cost import Rates
from kvmesh.errors import SetupError
from kvmesh.prefix import Name, chunk_names
from kvmesh.tasks import Background, Notifier, in_thread, race
from kvmesh.trust import Trust
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.indexer_pb2 import Member
from kvmesh_worker import decisions
from kvmesh_worker.archive import Archive
from kvmesh_worker.engine import Engine, EngineDown, EngineFacts
from kvmesh_worker.idle_saves import keep_saving
from kvmesh_worker.misses.inquiry import Inquiry
from kvmesh_worker.peers import Peers
from kvmesh_worker.publisher import Publisher
from kvmesh_worker.slot_cache import SlotCache
from kvmesh_worker.snapshots import Snapshots
from kvmesh_worker.standby import Standby
from kvmesh_worker.tally import Tally

log = structlog.get_logger()

_LONGEST_BACKOFF = 30
_MEMORY_SECONDS = 5
# Placement needs some rates for a model that is not loaded.
_UNMEASURED = Rates(prefill=(0.001,), decode=0.01, save=0, restore=0, token_bytes=0)


def _resident_bytes() -> int:
    total, worker = 0, psutil.Process()
    for process in (worker, *worker.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


class Worker:
    def __init__(
        self, member: Member, archive: Archive, changed: Notifier, indexer: grpc.aio.Channel, trust: Trust, grace: float
    ) -> None:
        self.member = member
        self.archive = archive
        self.changed = changed
        self.grace_seconds = grace
        self.publisher = Publisher(member, indexer, trust, archive.store, self._names_in_slots)
        self.tally = Tally()
        self.peers = Peers(member, trust, archive.store, self.publisher, self.tally)
        self.misses = Inquiry(archive.store, self.peers)
        self.requests = Background()
        # None while no engine runs; the store is served to peers all the same.
        self.cache: SlotCache | None = None
        self.standby = Standby(changed)
        self.stopping = False
        self._facts: EngineFacts | None = None
        self._draining: asyncio.Task[None] | None = None
        self._memory_bytes = 0
        self._sequence = itertools.count(1)

    @property
    def state(self) -> pb.State.ValueType:
        if self._draining:
            return pb.STATE_DRAINED if self._draining.done() else pb.STATE_DRAINING
        return pb.STATE_READY if self.cache or self.standby.model else pb.STATE_STARTING

    def status(self) -> pb.Status:
        store, facts, cache = self.archive.store, self._facts, self.cache
        status = pb.Status(worker=self.member, sequence=next(self._sequence), state=self.state, pid=os.getpid())
        status.store_bytes, status.store_quota_bytes = store.used_bytes, store.quota
        status.memory_bytes = self._memory_bytes
        if facts:
            status.model, status.namespace, status.renderer = facts.model, facts.namespace, facts.renderer
            status.context, status.storage, status.serial = facts.context, facts.storage, facts.piped
        if self.standby.model and not cache:
            status.model = self.standby.model
            status.rates.CopyFrom(_UNMEASURED.to_message())
            status.slots.add()
        if cache:
            rates = cache.meter.rates
            status.engine_pid, status.engine_statistics = cache.engine.facts.pid, cache.engine.statistics
            status.rates.CopyFrom(rates.to_message())
            status.probe_seconds = cache.meter.probe_seconds
            status.queued = len(cache.queue) + cache.sharing
            status.wait_seconds, status.service_seconds = cache.wait_seconds(), cache.meter.service.seconds
            status.backlog_seconds = sum(job.prompt_seconds(rates) for job in cache.jobs)
            for slot in cache.slots:
                displace = decisions.displace_seconds(slot.held, rates)
                status.slots.add(
                    busy=bool(slot.job),
                    tokens=slot.held.length,
                    unsaved_tokens=slot.held.unsaved,
                    displace_seconds=displace,
                    turn=slot.held.turn,
                )
        return status

    async def running(self) -> SlotCache | None:
        """The cache of an engine that can take a request now. Raises ApiError if a model on standby cannot load."""
        while self.cache or self.standby.model:
            if not (cache := self.cache):
                await self.standby.ask()
                continue
            try:
                await cache.refresh()
                return cache
            except EngineDown:
                while self.cache is cache:
                    await self.changed.wait()
        return None

    def _names_in_slots(self) -> tuple[set[Name], set[Name]]:
        if not self.cache:
            return set(), set()
        resident = {name for slot in self.cache.slots for name in chunk_names(slot.held.namespace, slot.held.tokens)}
        return resident, {name for job in self.cache.jobs for name in chunk_names(job.namespace, job.prompt)}

    async def supervise(self, start_engine: Callable[[], AbstractAsyncContextManager[Engine]]) -> None:
        """Runs engines one after another. Raises SetupError only if the first cannot start."""
        backoff = 0.0
        while True:
            started = time.monotonic()
            try:
                async with start_engine() as engine:
                    await self._run(engine)
            except (SetupError, OSError) as error:
                if not self._facts:
                    raise
                log.error("the engine cannot start again", reason=str(error))
            backoff = 0 if self.standby.model or time.monotonic() - started > 2 * _LONGEST_BACKOFF else backoff
            await asyncio.sleep(backoff)
            backoff = min(_LONGEST_BACKOFF, 2 * backoff or 0.25)

    async def _run(self, engine: Engine) -> None:
        async def watch() -> None:
            reason = await engine.failed()
            if facts.shared:
                log.info("the server's slots are gone", reason=reason)
            else:
                log.error("restarting the engine", reason=reason)

        self._facts = facts = engine.facts
        self.archive.owners.note_model(facts.namespace, facts.model)
        self.peers.sketch = facts.sketch
        self.tally.engine_starts.inc()
        self._memory_bytes = await in_thread(_resident_bytes)
        archive = Snapshots(self.archive, facts) if facts.snapshots else self.archive
        self.cache = cache = SlotCache(engine, archive, self.changed)
        cache.queue.open = not self._draining
        if facts.shared:
            # Any earlier, the worker would be ready with the one slot of a model on standby.
            self.standby.wanted.clear()
            self.standby.offer(facts.model)
        log.info("engine ready", model=facts.model, slots=facts.slots, context=facts.context, engine_pid=facts.pid)
        self.changed.notify()
        try:
            await race(watch(), keep_saving(cache), self._watch_memory())
        finally:
            self.cache = None
            cache.queue.close()
            self.changed.notify()

    async def _watch_memory(self) -> None:
        while True:
            await asyncio.sleep(_MEMORY_SECONDS)
            self._memory_bytes = await in_thread(_resident_bytes)
            self.changed.notify()

    async def drain(self) -> None:
        """Returns when the worker is drained or has been resumed."""
        if not self._draining:
            self._draining = asyncio.create_task(self._drain())
            self._draining.add_done_callback(lambda _: self.changed.notify())
            if self.cache:
                self.cache.queue.close()
            self.changed.notify()
        await asyncio.wait([self._draining])

    async def _drain(self) -> None:
        deadline = asyncio.get_running_loop().time() + self.grace_seconds
        await self.requests.join()
        if not self.stopping:
            deadline = asyncio.get_running_loop().time() + self.grace_seconds
        await self._save_slots()
        await self.archive.flush()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                with suppress(grpc.aio.AioRpcError):
                    await self.publisher.publish()
                if self._facts and self.publisher.peers:
                    # When the whole fleet stops, this lets the peers get their own signal and decline.
                    await asyncio.sleep(0.3 if self.stopping else 0)
                    await self.peers.hand_over(self._facts.namespace)

    async def _save_slots(self) -> None:
        if cache := self.cache:
            with suppress(EngineDown):
                for slot in cache.slots:
                    await cache.save(slot)

    def resume(self) -> None:
        if self._draining:
            self._draining.cancel()
        self._draining = None
        if self.cache:
            self.cache.queue.open = True
        self.changed.notify()

    async def stop(self) -> None:
        """Drains, but ends the requests that have not finished in half the grace period, to leave time for saving."""

        async def end_requests() -> None:
            await asyncio.sleep(self.grace_seconds / 2)
            await self.requests.cancel()
            await asyncio.Event().wait()

        self.stopping = True
        await race(self.drain(), end_requests())
