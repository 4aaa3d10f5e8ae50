"""Redis's faults as gRPC statuses."""

from collections.abc import Awaitable

import grpc
from redis.exceptions import RedisClusterException, RedisError

from kvmesh import rpc
from kvmesh_indexer.index import StaleEpoch

REDIS_FAULTS = (RedisError, RedisClusterException, OSError)


async def answer[T](context: rpc.Context, call: Awaitable[T]) -> T:
    try:
        return await call
    except StaleEpoch as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
    except REDIS_FAULTS as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, f"Redis: {error}")
