"""Many token streams through one router, from scripted workers that compute nothing."""

import asyncio
import os
import secrets
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean

import msgspec
import numpy as np
import psutil

from kvmesh import rpc
from kvmesh.cost import Rates
from kvmesh.trust import Trust
from kvmesh.v1 import indexer_pb2, worker_pb2_grpc
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.indexer_pb2_grpc import IndexerStub
from kvmesh_cli.bench.client import connect, tokens_a_second
from kvmesh_cli.bench.lookup import private_redis
from kvmesh_cli.bench.report import Row
from kvmesh_cli.bench.systems import Server, kvmesh, start_child
from kvmesh_cli.options import LOOPBACK
from kvmesh_worker.outbox import Outbox

_RATE = 50
_SECONDS = 10


def _event(**fields: object) -> bytes:
    """About as long as llama-server's."""
    labels = {"id": "chatcmpl-" + "0" * 32, "model": "scripted", "object": "chat.completion.chunk", "created": 2**30}
    return b"data: " + msgspec.json.encode({**fields, **labels, "system_fingerprint": "b0000-0000000"}) + b"\n\n"


class _ScriptedWorker(worker_pb2_grpc.WorkerServicer):
    """Its slots decode together, as an engine's do, and their tokens leave through the real worker's outbox."""

    def __init__(self, slots: int, tokens: int) -> None:
        rates = Rates((1e-5,), 1 / _RATE, 0, 0, 0).to_message()
        self.status = pb.Status(state=pb.STATE_READY, model="scripted", context=4096, rates=rates, sequence=1)
        self.status.slots.extend([pb.SlotStatus()] * slots)
        self._tokens = tokens

    async def Watch(self, request: pb.WatchRequest, context: rpc.Context) -> None:  # type: ignore[override]
        await context.write(self.status)
        await asyncio.Event().wait()

    async def _decode(self, outbox: Outbox) -> None:
        token, first = _event(choices=[{"delta": {"content": " word"}}]), int(time.monotonic() * _RATE) + 1
        outbox.put(pb.GenerateEvent(accepted=pb.Accepted(), status=self.status))
        for step in range(first, first + self._tokens):
            if (delay := step / _RATE - time.monotonic()) > 0:
                await asyncio.sleep(delay)
            await outbox.put_body(token)
        await outbox.put_body(_event(choices=[], usage={"prompt_tokens": 1, "completion_tokens": self._tokens}))
        outbox.put(pb.GenerateEvent(outcome=pb.Outcome(source="none", prompt_tokens=1), status=self.status))
        outbox.close()

    async def Generate(self, request: pb.GenerateRequest, context: rpc.Context) -> None:  # type: ignore[override]
        outbox = Outbox()
        await asyncio.gather(self._decode(outbox), outbox.deliver(context.write))


async def measure(redis_server: Path, folder: Path, streams: int, seconds: float = _SECONDS) -> list[Row]:
    trust, tokens = Trust(secrets.token_hex(16)), int(seconds * _RATE)
    indexer = rpc.join_address(LOOPBACK, port := rpc.check_port(LOOPBACK, 0))
    worker = _ScriptedWorker(streams, tokens)  # type: ignore[abstract]
    async with AsyncExitStack() as stack:
        redis = await stack.enter_async_context(private_redis(redis_server, folder))
        child = await start_child(kvmesh("indexer", {"port": port, "redis": redis, "token": trust.token}))
        stack.push_async_callback(child.stop, 1)
        services = {"kvmesh.v1.Worker": partial(worker_pb2_grpc.add_WorkerServicer_to_server, worker)}
        server = await stack.enter_async_context(rpc.serve(LOOPBACK, 0, trust, services))
        member = indexer_pb2.Member(id="scripted", address=rpc.join_address(LOOPBACK, server.port), epoch=1)
        worker.status.worker.CopyFrom(member)
        channel = await stack.enter_async_context(rpc.open_channel(indexer, trust))
        request = indexer_pb2.PublishRequest(worker=member, lease_ms=600_000)
        await IndexerStub(channel).Publish(request, metadata=rpc.call_metadata(trust), wait_for_ready=True, timeout=60)

        client = await stack.enter_async_context(connect())
        router = Server(client)
        stack.push_async_callback(router.stop)
        options = {"port": router.port, "grpc-port": rpc.check_port(LOOPBACK, 0), "indexer": indexer}
        await router.start(kvmesh("router", {**options, "token": trust.token}))
        assert router.child
        process = psutil.Process(router.child.pid)
        _give_one_core(process)

        before, started = sum(process.cpu_times()[:2]), time.perf_counter()
        messages = [{"role": "user", "content": "Hello"}]
        replies = await asyncio.gather(*(client.chat(router.url, messages, tokens) for _ in range(streams)))
        load = (sum(process.cpu_times()[:2]) - before) / (time.perf_counter() - started)
    speeds = [tokens_a_second([reply]) for reply in replies]
    gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals)]
    return [
        Row(f"{streams} streams: mean", "tokens/s", {"kvmesh": mean(speeds), "sent": _RATE}),
        Row(f"{streams} streams: slowest", "tokens/s", {"kvmesh": min(speeds), "sent": _RATE}),
        Row("p99 pause", "ms", {"kvmesh": 1000 * np.percentile(gaps, 99).item(), "sent": 1000 / _RATE}),
        Row("the router's load", "cores", {"kvmesh": load}),
    ]


def _give_one_core(router: psutil.Process) -> None:
    """Where the system allows it, the router gets the first core, and this process the others."""
    with suppress(AttributeError, ValueError):
        first, *others = sorted(os.sched_getaffinity(0))
        for process, cores in ((router, [first]), (psutil.Process(), others or [first])):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores)
