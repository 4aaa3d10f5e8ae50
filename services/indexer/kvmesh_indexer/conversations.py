"""The Conversations gRPC service."""

from redis.asyncio import Redis, RedisCluster

from kvmesh import rpc


def services(redis: Redis | RedisCluster, token: str) -> rpc.Services:
    return {}
