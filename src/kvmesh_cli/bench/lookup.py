"""An index lookup for a long prompt among a million chunks, beside a Redis PING."""

import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

from kvmesh.prefix import CHUNK_TOKENS, NAME_BYTES
from kvmesh.rpc import check_port
from kvmesh.v1 import indexer_pb2 as pb
from kvmesh_cli.bench.report import Row
from kvmesh_cli.bench.systems import start_child
from kvmesh_cli.options import LOOPBACK
from kvmesh_indexer.index import Index
from kvmesh_indexer.service import reach_redis

_CHUNKS = 1_000_000
_PROMPT_TOKENS = 100_000
_CALLS = 2000


async def _milliseconds(call: Callable[[], Awaitable[object]]) -> float:
    started = time.perf_counter()
    await call()
    return 1000 * (time.perf_counter() - started)


@asynccontextmanager
async def private_redis(program: Path, folder: Path) -> AsyncIterator[str]:
    """Gives its URL."""
    port = check_port(LOOPBACK, 0)
    server = await start_child([program, "--bind", LOOPBACK, "--port", port, "--dir", folder, "--save", ""])
    try:
        yield f"redis://{LOOPBACK}:{port}"
    finally:
        await server.stop(grace=1)


async def measure(redis_server: Path, folder: Path, fleet_sizes: list[int]) -> list[Row]:
    names, rows = _PROMPT_TOKENS // CHUNK_TOKENS, []
    async with private_redis(redis_server, folder) as url, await reach_redis(url, patience=10) as redis:
        for workers in fleet_sizes:
            await redis.flushall()
            index, prompt = Index(redis, ""), os.urandom(names * NAME_BYTES)
            # Every worker has some of the prompt, and one has most of it in a slot as well.
            for number in range(1, workers + 1):
                held = prompt[: (names - 2) // number * NAME_BYTES]
                request = pb.PublishRequest(worker=pb.Member(id=str(number)), lease_ms=600_000)
                request.stored.added = held + os.urandom(_CHUNKS // workers * NAME_BYTES)
                request.resident.added = held if number == 1 else b""
                await index.publish(request)
            lookup = partial(index.lookup, prompt)
            pairs = [(await _milliseconds(lookup), await _milliseconds(redis.ping)) for _ in range(_CALLS)]
            values = dict(zip(("kvmesh", "PING"), map(median, zip(*pairs, strict=True)), strict=True))
            rows.append(Row(f"lookup of {_PROMPT_TOKENS:,} tokens, {workers} workers", "ms", values))
    return rows
