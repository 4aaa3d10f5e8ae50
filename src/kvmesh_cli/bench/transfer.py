"""Moving state between two workers, beside a plain socket, and what that does to a token stream."""

import asyncio
import socket
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from statistics import median

import grpc

from kvmesh import rpc
from kvmesh.errors import SetupError
from kvmesh.prefix import Tokens
from kvmesh.trust import Trust, read_secret
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.cache_pb2 import PurgeRequest
from kvmesh.v1.cache_pb2_grpc import CacheStub
from kvmesh.v1.worker_pb2_grpc import WorkerStub
from kvmesh_cli.bench.client import Prose
from kvmesh_cli.bench.disk import warm_free_memory
from kvmesh_cli.bench.report import Row, Samples, progress
from kvmesh_cli.bench.systems import Mesh
from kvmesh_cli.options import LOOPBACK

_BLOCK = 1 << 20
_RUNS_SHOWN: dict[str, Callable[[list[float]], float]] = {"median": median, "worst": max}


async def _socket_rate(size: int, file: Path | None = None) -> float:
    """Bytes a second from one thread's memory to another's, and on into `file` if there is one."""
    blocks = max(1, size // _BLOCK)
    if file:
        warm_free_memory(file.parent, size)
    with (
        socket.create_server((LOOPBACK, 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
        file.open("wb", buffering=0) if file else nullcontext() as sink,
    ):

        def send() -> None:
            block = b"k" * _BLOCK
            for _ in range(blocks):
                sender.sendall(block)

        def receive() -> None:
            buffer, left = bytearray(_BLOCK), blocks * _BLOCK
            while left:
                left -= receiver.recv_into(buffer, _BLOCK, socket.MSG_WAITALL)
                if sink:
                    sink.write(buffer)

        started = time.perf_counter()
        await asyncio.gather(asyncio.to_thread(send), asyncio.to_thread(receive))
        return blocks * _BLOCK / (time.perf_counter() - started)


@asynccontextmanager
async def _channel(mesh: Mesh, worker: int) -> AsyncIterator[tuple[grpc.aio.Channel, tuple[tuple[str, str], ...]]]:
    """With the metadata for its calls."""
    trust = Trust(read_secret(mesh.folder / "token"))
    async with rpc.open_channel((await mesh.workers())[worker]["address"], trust) as channel:
        await channel.channel_ready()
        yield channel, rpc.call_metadata(trust)


async def _move(mesh: Mesh, tokens: Tokens) -> tuple[float, float]:
    """Has the second worker fetch the first one's state, and returns when that began and ended."""
    async with _channel(mesh, 0) as (first, metadata), _channel(mesh, 1) as (second, _):
        status = await anext(aiter(WorkerStub(first).Watch(pb.WatchRequest(), metadata=metadata)))
        sketch = (await WorkerStub(first).Offer(pb.OfferRequest(), metadata=metadata)).sketch
        request = pb.AdoptRequest(
            source=status.worker, sketch=sketch, prefix=pb.Prefix(namespace=status.namespace, tokens=tokens.packed)
        )
        started = time.perf_counter()
        if (await WorkerStub(second).Adopt(request, metadata=metadata)).stored_tokens < len(tokens):
            raise SetupError("the state did not arrive: is the disk full, or can this model's state not be stored?")
        return started, time.perf_counter()


async def _empty_receiver(mesh: Mesh) -> None:
    async with _channel(mesh, 1) as (channel, metadata):
        await CacheStub(channel).Purge(PurgeRequest(), metadata=metadata)


async def measure(mesh: Mesh, prose: Prose, tokens: Tokens, runs: int) -> list[Row]:
    client, folder, samples = mesh.setup.client, mesh.setup.folder, Samples()
    progress(f"Computing {len(tokens):,} tokens")
    await mesh.take_out(1)
    await client.call(f"{mesh.url}/v1/completions", {"prompt": tokens.ids(), "max_tokens": 1})
    await mesh.settle()
    size = (await mesh.workers())[0]["store_bytes"]
    pauses = defaultdict[str, list[float]](list)
    for _ in range(runs):
        await mesh.stop()
        await mesh.start()
        await asyncio.sleep(1)
        for case in ("first after a start", "later"):
            await _empty_receiver(mesh)
            warm_free_memory(folder, size)
            started, ended = await _move(mesh, tokens)
            rates = {
                mesh.name: size / (ended - started),
                "a socket": await _socket_rate(size),
                "a socket into a file": await _socket_rate(size, folder / "copy"),
            }
            (folder / "copy").unlink()
            for name, rate in rates.items():
                samples.add(f"moving {size / 1e6:,.0f} MB, {case}", "MB/s", name, rate / 1e6)

        await _empty_receiver(mesh)
        warm_free_memory(folder, size)
        stream = asyncio.create_task(client.chat(mesh.url, [prose.message("user", 16)], 400, ignore_eos=True))
        await asyncio.sleep(0.7)
        started, ended = await _move(mesh, tokens)
        reply = await stream
        pauses[mesh.name].append(1000 * reply.longest_gap(started, ended))
        # For equally long, since a longer watch finds longer pauses.
        pauses["no transfer"].append(1000 * reply.longest_gap(2 * started - ended, started))
    return [
        *samples.rows(),
        *(
            Row(f"longest pause in a stream, {case} run", "ms", {name: pick(each) for name, each in pauses.items()})
            for case, pick in _RUNS_SHOWN.items()
        ),
    ]
