"""The Indexer gRPC service and its process."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

import grpc
import structlog
from redis.asyncio import Redis, RedisCluster
from redis.exceptions import AuthenticationError

from kvmesh import rpc
from kvmesh.errors import SetupError
from kvmesh.prefix import NAME_BYTES
from kvmesh.tasks import race, stop_signal
from kvmesh.trust import Trust
from kvmesh.v1 import indexer_pb2 as pb
from kvmesh.v1 import indexer_pb2_grpc
from kvmesh_indexer import conversations, records
from kvmesh_indexer.faults import REDIS_FAULTS, answer
from kvmesh_indexer.index import Index, connect
from kvmesh_indexer.tally import Tally

log = structlog.get_logger()

_CONNECT_SECONDS = 5


@dataclass(frozen=True)
class IndexerSettings:
    host: str
    port: int
    trust: Trust
    redis_url: str = field(repr=False)
    redis_password: str | None = field(default=None, repr=False)


class IndexerService(indexer_pb2_grpc.IndexerServicer):
    def __init__(self, index: Index, tally: Tally) -> None:
        self._index = index
        self._tally = tally

    async def Lookup(self, request: pb.LookupRequest, context: rpc.Context) -> pb.LookupResponse:
        await _check_names(context, request.names)
        candidates = await answer(context, self._index.lookup(request.names))
        if rpc.adopt_request_id(context):
            log.info("lookup", chunks=len(request.names) // NAME_BYTES, candidates=len(candidates))
        return pb.LookupResponse(candidates=candidates)

    async def Publish(self, request: pb.PublishRequest, context: rpc.Context) -> pb.PublishResponse:
        if not (request.worker.id and request.lease_ms):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "worker.id and lease_ms are required")
        for tier in (request.stored, request.resident, request.computing):
            await _check_names(context, request.lookup, tier.added, tier.removed)
        response = await answer(context, self._index.publish(request))
        if rpc.adopt_request_id(context):
            log.info("published", worker=request.worker.id, stored_chunks=response.chunks.stored)
        return response

    async def Withdraw(self, request: pb.WithdrawRequest, context: rpc.Context) -> pb.WithdrawResponse:
        await answer(context, self._index.withdraw(request.worker))
        return pb.WithdrawResponse()

    async def ListWorkers(self, request: pb.ListWorkersRequest, context: rpc.Context) -> pb.ListWorkersResponse:
        return pb.ListWorkersResponse(workers=await answer(context, self._index.workers()))

    async def Scrape(self, request: pb.ScrapeRequest, context: rpc.Context) -> pb.Metrics:
        return self._tally.packed()


async def _check_names(context: rpc.Context, *lists: bytes) -> None:
    if any(len(names) % NAME_BYTES for names in lists):
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"chunk names are {NAME_BYTES} bytes each")


async def reach_redis(url: str, password: str | None = None, patience: float = 0) -> Redis | RedisCluster:
    """Tries for `patience` seconds, since Redis may still be starting."""
    deadline = asyncio.get_running_loop().time() + patience
    while True:
        try:
            return await connect(url, password)
        except (*REDIS_FAULTS, ValueError) as error:
            if isinstance(error, ValueError | AuthenticationError) or asyncio.get_running_loop().time() >= deadline:
                raise SetupError(f"cannot use Redis: {error}") from error
        await asyncio.sleep(0.05)


async def _report_health(server: rpc.Server, index: Index, tally: Tally) -> None:
    while True:
        try:
            tally.workers.set(len(await index.workers()))
        except REDIS_FAULTS as error:
            log.warning("Redis is down", error=str(error))
            await server.set_serving(False)
        else:
            await server.set_serving(True)
        tally.redis_up.set(server.serving)
        await asyncio.sleep(2)


async def run(settings: IndexerSettings) -> None:
    settings.trust.check_listen(settings.host)
    redis = await reach_redis(settings.redis_url, settings.redis_password, _CONNECT_SECONDS)
    token = settings.trust.token
    index, tally = Index(redis, token), Tally(settings.port)
    add = partial(indexer_pb2_grpc.add_IndexerServicer_to_server, IndexerService(index, tally))
    services: rpc.Services = {
        "kvmesh.v1.Indexer": add,
        **conversations.services(redis, token),
        **records.services(redis, token),
    }
    try:
        async with rpc.serve(settings.host, settings.port, settings.trust, services, around=tally.call) as server:
            log.info("listening", grpc=rpc.join_address(settings.host, server.port))
            await race(stop_signal().wait(), _report_health(server, index, tally))
    finally:
        await redis.aclose()
