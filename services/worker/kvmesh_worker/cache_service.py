"""The Cache gRPC service: an operator's view of what this worker keeps."""

import heapq
from collections import deque
from collections.abc import Callable
from functools import cache, partial

import grpc
import structlog

from kvmesh import rpc
from kvmesh.prefix import Name
from kvmesh.tasks import in_thread
from kvmesh.v1 import cache_pb2 as pb
from kvmesh.v1 import cache_pb2_grpc
from kvmesh_worker.engine import EngineDown, StateRefused
from kvmesh_worker.owners import Directory
from kvmesh_worker.slot_cache import SlotCache
from kvmesh_worker.slots import Held
from kvmesh_worker.store import files
from kvmesh_worker.store.chunk import Chunk, DamagedChunk
from kvmesh_worker.worker import Worker

log = structlog.get_logger()

_READ_BYTES = 1 << 20


def _describe(chunks: list[Chunk], leaves: dict[Name, float], owners: Directory, listed: int) -> pb.DescribeResponse:
    owner = cache(lambda namespace: pb.Owner(**vars(owners.owner(namespace))))
    holding = cache(lambda namespace: pb.Holding(owner=owner(namespace)))
    for chunk in chunks:
        total = holding(chunk.namespace)
        total.size += chunk.file_bytes
        total.chunks += 1
        total.tokens += chunk.end - chunk.first
        total.sequences += chunk.name in leaves
    latest = heapq.nlargest(listed, (chunk for chunk in chunks if chunk.name in leaves), lambda leaf: leaves[leaf.name])
    return pb.DescribeResponse(
        holdings=map(holding, {chunk.namespace for chunk in chunks}),
        sequences=[
            pb.Sequence(owner=owner(leaf.namespace), name=leaf.name, tokens=leaf.end, used=leaves[leaf.name])
            for leaf in latest
        ],
    )


async def _empty_slots(slots: SlotCache, doomed: Callable[[Name], bool]) -> int:
    emptied = 0
    for slot in slots.slots:
        # Another owner's request is waited for only while it has yet to replace what the slot held.
        if slot.job and not any(doomed(name) for name in (slot.job.namespace, slot.held.namespace) if name):
            continue
        async with slot.lock:
            # A slot without a namespace still has whatever was last computed in it.
            if not slot.held.namespace or doomed(slot.held.namespace):
                emptied += bool(slot.held.length)
                slot.held = Held()
                await slots.engine.erase(slot.id)
    slots.forget(doomed)
    slots.changed.notify()
    return emptied


class CacheService(cache_pb2_grpc.CacheServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._archive, self._store = worker.archive, worker.archive.store

    async def Describe(self, request: pb.DescribeRequest, context: rpc.Context) -> pb.DescribeResponse:
        await self._archive.flush()
        tree, owners = self._store.tree, await self._archive.owners.directory(request.tenants)
        leaves = {name: tree.used[name] for name in tree.leaves}
        response = await in_thread(_describe, list(tree.chunks.values()), leaves, owners, request.sequences)
        response.staging_bytes = self._archive.staging.used_bytes
        return response

    async def Verify(self, request: pb.VerifyRequest, context: rpc.Context) -> pb.VerifyResponse:
        store, response = self._store, pb.VerifyResponse()
        await self._archive.flush()
        for chunk in list(store.tree.chunks.values()):
            if store.tree.chunks.get(chunk.name) is not chunk:
                continue
            response.chunks += 1
            response.size += chunk.file_bytes
            try:
                await in_thread(deque, files.read_file(store.folder, chunk, _READ_BYTES), 0)
            except DamagedChunk as damage:
                # Unless it was evicted while it was being read.
                if store.tree.chunks.get(chunk.name) is chunk:
                    response.damaged += 1
                    response.dropped += await store.drop(damage)
        return response

    async def Purge(self, request: pb.PurgeRequest, context: rpc.Context) -> pb.PurgeResponse:
        rpc.adopt_request_id(context)
        worker, slots, response = self._worker, self._worker.cache, pb.PurgeResponse()
        owners = await self._archive.owners.directory([*request.tenants, *request.doomed_tenants])

        def doomed(namespace: Name) -> bool:
            owner = owners.owner(namespace)
            of_model = not request.HasField("model") or owner.model == request.model
            return of_model and (not request.doomed_tenants or owner.tenant in (None, *request.doomed_tenants))

        # From the top tier down, since each one feeds the next.
        if slots:
            try:
                response.slots = await _empty_slots(slots, doomed)
            except (EngineDown, StateRefused) as error:
                await context.abort(grpc.StatusCode.UNAVAILABLE, f"a slot could not be emptied: {error}")
            if slots.engine.facts.shared:
                response.remains.append("the attached server's own RAM cache, until it restarts")
        elif worker.standby.model and worker.status().storage in ("", "snapshots"):
            response.remains.append("any snapshots of the attached model: purge again while it is loaded")
        worker.misses.forget(doomed)
        response.size, remains = await (slots.archive if slots else self._archive).purge(doomed)
        response.remains.extend(remains)
        if request.HasField("model") and not all(owners.owner(name).model for name in self._store.tree.namespaces):
            response.remains.append("chunks of a model whose name this worker does not know")
        try:
            await worker.publisher.publish()
        except grpc.aio.AioRpcError:
            response.remains.append("the chunks' hashes in the index, until the indexer is back")
        log.info("purged", bytes=response.size, slots=response.slots)
        return response


def services(worker: Worker) -> rpc.Services:
    return {"kvmesh.v1.Cache": partial(cache_pb2_grpc.add_CacheServicer_to_server, CacheService(worker))}
