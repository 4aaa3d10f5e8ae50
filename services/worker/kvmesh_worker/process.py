"""The worker process: puts its parts together, and runs them until it is told to stop."""

import ctypes
import platform
import shutil
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog

from kvmesh import rpc
from kvmesh.folders import data_folder, in_memory, scratch_folder
from kvmesh.tasks import Background, Notifier, in_thread, race, stop_signal
from kvmesh.trust import Trust, ensure_secret
from kvmesh.v1 import worker_pb2, worker_pb2_grpc
from kvmesh.v1.indexer_pb2 import Member
from kvmesh_worker import cache_service
from kvmesh_worker.archive import Archive
from kvmesh_worker.attach.remote import Target
from kvmesh_worker.attach.start import attach
from kvmesh_worker.engine import Engine
from kvmesh_worker.llama.flags import Launch
from kvmesh_worker.llama.identity import FileFacts
from kvmesh_worker.llama.start import run_llama_server
from kvmesh_worker.llama.transport import Transport
from kvmesh_worker.pipe.start import Program, Starter
from kvmesh_worker.service import WorkerService
from kvmesh_worker.staging import Staging
from kvmesh_worker.standby import Standby
from kvmesh_worker.store.store import ChunkStore
from kvmesh_worker.worker import Worker

log = structlog.get_logger()

# A private llama-server, a subprocess engine, or a model of a server that runs already.
Source = Launch | Program | Target


@dataclass(frozen=True)
class WorkerSettings:
    launch: Source
    data_dir: Path
    host: str
    port: int
    # HOST:PORT under which others reach it, if not the one that it listens on.
    advertise: str | None
    indexer: str
    trust: Trust
    # The workers that share this machine's disk and memory, this one included.
    neighbours: int
    cache_bytes: int | None
    staging_bytes: int
    queue_limit: int
    queue_seconds: float
    grace_seconds: float


async def _report_health(server: rpc.Server, worker: Worker) -> None:
    while True:
        seen = worker.changed.changes
        if (serving := worker.state == worker_pb2.STATE_READY) != server.serving:
            await server.set_serving(serving)
        await worker.changed.wait(since=seen)


StartEngine = Callable[[Archive, Standby], AbstractAsyncContextManager[Engine]]


async def open_engines(
    stack: AsyncExitStack, source: Source, folder: Path, staging_bytes: int, neighbours: int = 1
) -> tuple[Staging, StartEngine]:
    """Where the engine's slot files lie, and how to get a run of it. Both last as long as `stack`."""
    given, known = source.slot_dir if isinstance(source, Target) else None, FileFacts(folder / "files.json")
    slot_dir = given or stack.enter_context(scratch_folder())
    memory = min(staging_bytes, shutil.disk_usage(slot_dir).free // (2 * neighbours)) if in_memory(slot_dir) else 0
    if not isinstance(source, Target):
        staging = Staging(slot_dir, folder / "staging", memory)
        if isinstance(source, Program):
            starter = await in_thread(Starter, source)
            return staging, lambda archive, _: starter.run(archive)
        return staging, lambda archive, _: run_llama_server(source, slot_dir, archive, known)
    # A server in a container could not follow a link out of its folder.
    staging = Staging(slot_dir, None, memory, prefix=f"kvmesh-{ensure_secret(folder / 'id', length=4)}-")
    staging.sweep()
    stack.callback(staging.sweep)
    transport = await stack.enter_async_context(Transport())
    return staging, lambda archive, standby: attach(transport, source, archive, known, standby)


def _keep_buffers() -> None:
    """glibc gives each 1 MiB message's pages back to the system, and getting them again makes a transfer 4x slower."""
    if platform.libc_ver()[0] == "glibc":
        mmap_threshold, trim_threshold = -3, -1
        ctypes.CDLL(None).mallopt(mmap_threshold, 4 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 24 << 20)


async def run(settings: WorkerSettings) -> None:
    _keep_buffers()
    stop, changed = stop_signal(), Notifier()
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(data_folder(settings.data_dir))
        staging, start = await open_engines(stack, settings.launch, folder, settings.staging_bytes, settings.neighbours)
        store = await in_thread(ChunkStore, folder, changed, quota=settings.cache_bytes, neighbours=settings.neighbours)

        member = Member(id=ensure_secret(folder / "id", length=4), epoch=time.time_ns() // 1_000_000)
        indexer = await stack.enter_async_context(rpc.open_channel(settings.indexer, settings.trust))
        worker = Worker(member, Archive(store, staging), changed, indexer, settings.trust, settings.grace_seconds)
        stack.push_async_callback(worker.peers.close)
        service = WorkerService(worker, queue_limit=settings.queue_limit, queue_seconds=settings.queue_seconds)
        add = partial(worker_pb2_grpc.add_WorkerServicer_to_server, service)
        services: rpc.Services = {"kvmesh.v1.Worker": add, **cache_service.services(worker)}
        server = await stack.enter_async_context(rpc.serve(settings.host, settings.port, settings.trust, services))
        member.address = settings.advertise or rpc.join_address(settings.host, server.port)
        stack.push_async_callback(worker.publisher.withdraw)
        log.info("listening", worker=member.id, grpc=member.address, chunks=len(store.tree.chunks), quota=store.quota)

        preparing = Background()
        preparing.spawn(worker.archive.prepare())
        stack.push_async_callback(preparing.cancel)

        async def until_stopped() -> None:
            await stop.wait()
            await worker.stop()

        engine = partial(start, worker.archive, worker.standby)
        await race(
            until_stopped(), worker.supervise(engine), worker.publisher.run(changed), _report_health(server, worker)
        )
