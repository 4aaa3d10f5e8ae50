"""Which conversations were used lately, and on which worker; activity.lua has the keys."""

from contextlib import suppress
from importlib.resources import files

from redis.asyncio import Redis, RedisCluster

from kvmesh.prefix import digest
from kvmesh.v1 import conversations_pb2 as pb
from kvmesh_indexer.faults import REDIS_FAULTS


class Activity:
    def __init__(self, redis: Redis | RedisCluster, token: str, keep_ms: int = 30 * 60_000) -> None:
        # Workers belong to one fleet.
        self._key = f"kvmesh:active:{{{digest(b'active', token.encode()).hex()[:12]}}}"
        self._script = redis.register_script((files(__package__) / "activity.lua").read_text())
        self._keep_ms = keep_ms

    async def note(self, name: pb.ConversationName, worker: str) -> None:
        """Without a `worker` the conversation is gone. A count is not worth failing a call for."""
        with suppress(*REDIS_FAULTS):
            await self._script([self._key], [self._keep_ms, digest(name.tenant, name.session), worker])

    async def counts(self) -> dict[str, int]:
        return {worker.decode(): count for worker, count in await self._script([self._key], [self._keep_ms])}
