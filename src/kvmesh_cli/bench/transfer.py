"""Moving state between two workers, beside a plain socket, and what that does to a token stream."""

import asyncio
import shutil
import socket
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from kvmesh import rpc
from kvmesh.errors import SetupError
from kvmesh.prefix import Tokens
from kvmesh.trust import Trust, read_secret
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.worker_pb2_grpc import WorkerStub
from kvmesh_cli.bench.client import Prose
from kvmesh_cli.bench.disk import warm_free_memory
from kvmesh_cli.bench.report import Row, progress
from kvmesh_cli.bench.systems import Mesh
from kvmesh_cli.options import LOOPBACK

_BLOCK = 1 << 20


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


async def _move(mesh: Mesh, tokens: Tokens) -> tuple[float, float]:
    """Has the second worker fetch the first one's state, and returns when that began and ended."""
    trust = Trust(read_secret(mesh.folder / "token"))
    addresses, metadata = [worker["address"] for worker in await mesh.workers()], rpc.call_metadata(trust)
    async with rpc.open_channel(addresses[0], trust) as first, rpc.open_channel(addresses[1], trust) as second:
        status = await anext(aiter(WorkerStub(first).Watch(pb.WatchRequest(), metadata=metadata)))
        await second.channel_ready()
        sketch = (await WorkerStub(first).Offer(pb.OfferRequest(), metadata=metadata)).sketch
        request = pb.AdoptRequest(
            source=status.worker, sketch=sketch, prefix=pb.Prefix(namespace=status.namespace, tokens=tokens.packed)
        )
        started = time.perf_counter()
        if (await WorkerStub(second).Adopt(request, metadata=metadata)).stored_tokens < len(tokens):
            raise SetupError("the state did not arrive: is the disk full, or can this model's state not be stored?")
        return started, time.perf_counter()


async def measure(mesh: Mesh, prose: Prose, tokens: Tokens, runs: int) -> list[Row]:
    client = mesh.setup.client
    progress(f"Computing {len(tokens):,} tokens")
    await mesh.take_out(1)
    await client.call(f"{mesh.url}/v1/completions", {"prompt": tokens.ids(), "max_tokens": 1})
    receiver = (await mesh.workers())[1]["id"]
    store = next(file.parent for file in mesh.folder.glob("workers/*/id") if read_secret(file) == receiver)
    rates, plain, filed, during, before = [], [], [], [], []
    for run in range(2 * runs):
        await mesh.stop()
        for folder in store.glob("chunks-*"):
            shutil.rmtree(folder)
        await mesh.start()
        await asyncio.sleep(1)
        warm_free_memory(store, (await mesh.workers())[0]["store_bytes"])
        if run % 2 == 0:
            started, ended = await _move(mesh, tokens)
            size = (await mesh.workers())[1]["store_bytes"]
            rates.append(size / (ended - started))
            plain.append(await _socket_rate(size))
            filed.append(await _socket_rate(size, mesh.setup.folder / f"copy-{run}"))
            continue
        stream = asyncio.create_task(client.chat(mesh.url, [prose.message("user", 16)], 400, ignore_eos=True))
        await asyncio.sleep(0.7)
        started, ended = await _move(mesh, tokens)
        reply = await stream
        during.append(reply.longest_gap(started, ended))
        before.append(reply.longest_gap(0, started))
    speeds = {mesh.name: rates, "a socket": plain, "a socket into a file": filed}
    return [
        Row(f"moving {size / 1e6:,.0f} MB", "MB/s", {name: median(each) / 1e6 for name, each in speeds.items()}),
        Row("longest pause in a stream", "ms", {mesh.name: 1000 * max(during), "no transfer": 1000 * max(before)}),
    ]
