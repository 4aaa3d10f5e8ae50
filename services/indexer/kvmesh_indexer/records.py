"""The Records gRPC service, over Redis."""

from functools import partial
from importlib.resources import files
from typing import Any

import structlog
from redis.asyncio import Redis, RedisCluster

from kvmesh import rpc, traces
from kvmesh.v1 import records_pb2 as pb
from kvmesh.v1 import records_pb2_grpc
from kvmesh_indexer.faults import answer
from kvmesh_indexer.index import fleet_tag

log = structlog.get_logger()

MOST_RECORDS = 1000


def _matches(kept: pb.KeptRecord, wanted: pb.RecordFilter) -> bool:
    values = {"tenant": kept.tenant, "model": kept.record.model, "id": kept.record.id}
    return all(values[field.name] == value for field, value in wanted.ListFields())


class RecordsService(records_pb2_grpc.RecordsServicer):
    def __init__(self, redis: Redis | RedisCluster, token: str) -> None:
        self._redis: Any = redis
        self._keys = [f"kvmesh:records:{fleet_tag(token)}:{part}" for part in ("order", "records", "totals")]
        self._order, self._records, self._totals = self._keys
        self._write = redis.register_script((files(__package__) / "records.lua").read_text())

    async def WriteRecords(self, request: pb.WriteRecordsRequest, context: rpc.Context) -> pb.WriteRecordsResponse:
        arguments: list[bytes | float] = [MOST_RECORDS, len(request.added)]
        for kept in request.added:
            record = kept.record
            sums = record.prompt_tokens, record.reused_tokens, record.generated_tokens, record.saved_seconds
            arguments += kept.key, kept.SerializeToString(), record.time, *sums
        for kept in request.amended:
            arguments += kept.key, kept.SerializeToString()
        await answer(context, self._write(self._keys, arguments))
        for kept in request.added:
            traces.adopt(kept.traceparent)
            log.info("recorded", request_id=kept.record.id)
        return pb.WriteRecordsResponse()

    async def _read(self, wanted: pb.RecordFilter, limit: int = 0) -> list[pb.KeptRecord]:
        keys = await self._redis.zrange(self._order, 0, -1 if wanted.ListFields() else limit - 1, desc=True)
        found = map(
            pb.KeptRecord.FromString, filter(None, await self._redis.hmget(self._records, keys) if keys else ())
        )
        return [kept for kept in found if _matches(kept, wanted)][: limit or None]

    async def ReadRecords(self, request: pb.ReadRecordsRequest, context: rpc.Context) -> pb.ReadRecordsResponse:
        return pb.ReadRecordsResponse(records=await answer(context, self._read(request.filter, request.limit)))

    async def ReadTotals(self, request: pb.ReadTotalsRequest, context: rpc.Context) -> pb.Totals:
        sums = await answer(context, self._redis.hgetall(self._totals))
        saved = float(sums.pop(b"saved_seconds", 0))
        return pb.Totals(saved_seconds=saved, **{name.decode(): int(value) for name, value in sums.items()})

    async def DropRecords(self, request: pb.RecordFilter, context: rpc.Context) -> pb.DropRecordsResponse:
        if keys := [kept.key for kept in await answer(context, self._read(request))]:
            await answer(context, self._redis.hdel(self._records, *keys))
            await answer(context, self._redis.zrem(self._order, *keys))
        return pb.DropRecordsResponse(dropped=len(keys))


def services(redis: Redis | RedisCluster, token: str) -> rpc.Services:
    return {"kvmesh.v1.Records": partial(records_pb2_grpc.add_RecordsServicer_to_server, RecordsService(redis, token))}
