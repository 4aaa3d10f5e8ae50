"""The index in Redis; index.lua has its keys and its logic."""

from importlib.resources import files
from typing import Any

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from kvmesh.prefix import CHUNK_TOKENS, digest
from kvmesh.v1 import indexer_pb2 as pb

Row = tuple[bytes, int, int, int]


class StaleEpoch(Exception):
    pass


async def connect(url: str, password: str | None = None) -> Redis | RedisCluster:
    """Connects to a single server, or to the whole cluster if the server is part of one."""
    # One retry replaces a connection that a restart broke; after that callers would rather go on without the index.
    options: dict[str, Any] = {
        "password": password,
        "socket_timeout": 5,
        "socket_connect_timeout": 2,
        "retry": Retry(NoBackoff(), 1),
    }
    client = Redis.from_url(url, max_connections=10_000, **options)
    try:
        if not (await client.info("cluster")).get("cluster_enabled"):
            return client
    except BaseException:
        await client.aclose()
        raise
    await client.aclose()
    return await RedisCluster.from_url(url, **options).initialize()


def fleet_tag(token: str) -> str:
    """Fleets that share a Redis but not a token cannot call each other, so they must not see each other either."""
    return f"{{{digest(b'fleet', token.encode()).hex()[:12]}}}"


class Index:
    def __init__(self, redis: Redis | RedisCluster, token: str) -> None:
        self._key = f"kvmesh:index:{fleet_tag(token)}"
        self._script = redis.register_script((files(__package__) / "index.lua").read_text())

    async def _run(self, *arguments: bytes | str | int) -> Any:
        return await self._script([self._key], arguments)

    async def lookup(self, names: bytes) -> list[pb.Candidate]:
        return _ranked(await self._run("lookup", names))

    async def workers(self) -> list[pb.Member]:
        return _members(await self._run("lookup", b""))

    async def publish(self, request: pb.PublishRequest) -> pb.PublishResponse:
        worker = request.worker
        member = worker.SerializeToString()
        tiers = (request.stored, request.resident, request.computing)
        changes = [names for tier in tiers for names in (tier.added, tier.removed)]
        answer = await self._run(
            "publish", worker.id, worker.epoch, member, request.lease_ms, int(request.reset), request.lookup, *changes
        )
        if not answer:
            raise StaleEpoch(f"a later start of worker {worker.id} holds its lease")
        (stored, resident, computing), rows = answer
        others = [row for row in rows if row[0] != member]
        return pb.PublishResponse(
            chunks=pb.Holdings(stored=stored, resident=resident, computing=computing),
            peers=_members(others),
            candidates=_ranked(others),
        )

    async def withdraw(self, worker: pb.Member) -> None:
        await self._run("withdraw", worker.id, worker.epoch)


def _members(rows: list[Row]) -> list[pb.Member]:
    return sorted((pb.Member.FromString(row[0]) for row in rows), key=lambda member: member.id)


def _ranked(rows: list[Row]) -> list[pb.Candidate]:
    holders = sorted(
        (row for row in rows if any(row[1:])), key=lambda row: (max(row[1:]), row[2], row[1]), reverse=True
    )
    return [
        pb.Candidate(
            worker=pb.Member.FromString(member),
            tokens=pb.Holdings(
                stored=stored * CHUNK_TOKENS, resident=resident * CHUNK_TOKENS, computing=computing * CHUNK_TOKENS
            ),
        )
        for member, stored, resident, computing in holders
    ]
