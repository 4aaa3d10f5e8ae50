"""Every other feature, through HTTP, gRPC and the command line, on a short and a long prompt."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial

from kvmesh.client import AsyncClient
from kvmesh.errors import SetupError
from kvmesh.prefix import CHUNK_TOKENS, NAME_BYTES, TOKEN_BYTES, Tokens
from kvmesh.rpc import join_address
from kvmesh_cli.bench.client import Prose
from kvmesh_cli.bench.report import Row, Samples, progress
from kvmesh_cli.bench.systems import Mesh, kvmesh
from kvmesh_cli.options import LOOPBACK
from kvmesh_worker.store.chunk import Chunk
from kvmesh_worker.store.files import ChunkWriter

_SHORT = 64
_QUERIES = ("/", "/health", "/metrics", "/admin/workers", "/admin/requests", "/admin/stats", "/admin/cache")
# A terabyte of state of an 8B model has about this many.
_FULL_STORE_CHUNKS = 30_000

Action = Callable[[], Awaitable[object]]


async def _command(*words: str) -> None:
    process = await asyncio.create_subprocess_exec(*kvmesh(words[0], {}), *words[1:], stdout=asyncio.subprocess.DEVNULL)
    if await process.wait():
        raise SetupError(f"kvmesh {' '.join(words)} failed")


class Features:
    def __init__(self, mesh: Mesh, prose: Prose, runs: int) -> None:
        self._mesh, self._prose, self._runs = mesh, prose, runs
        self._client = mesh.setup.client
        self._samples = Samples()

    async def _once(self, measure: str, name: str, action: Action) -> None:
        started = time.perf_counter()
        await action()
        self._samples.add(measure, "ms", name, 1000 * (time.perf_counter() - started))

    async def _time(self, measure: str, name: str, action: Action) -> None:
        await action()
        await self._mesh.settle()
        for _ in range(self._runs):
            await self._once(measure, name, action)

    async def _requests(self, tokens: int, grpc: AsyncClient) -> None:
        """The prompt is in its slot, so all that is left is the way there and one token."""
        text, url, name = self._prose.passage(tokens), self._mesh.url, f"{tokens:,} tokens"
        messages = [{"role": "user", "content": text}]
        bodies = {
            "/v1/chat/completions": {"messages": messages, "max_tokens": 1},
            "/v1/messages": {"messages": messages, "max_tokens": 1, "model": "bench"},
            "/v1/responses": {"input": messages, "max_output_tokens": 1},
            "/v1/messages/count_tokens": {"messages": messages, "model": "bench"},
            "/v1/completions": {"prompt": text, "max_tokens": 1},
        }
        for path, body in bodies.items():
            await self._time(path, name, partial(self._client.read, url + path, body))
        await self._time("gRPC Chat", name, partial(grpc.chat, messages=messages, sampling={"max_tokens": 1}))
        await self._time("gRPC Tokenize", name, partial(grpc.tokenize, text=text))
        turn = {"session_id": name, "message": "Go on.", "system_prompt": text, "max_new_tokens": 1}
        await self._time("/chat, a short turn", name, partial(self._client.read, f"{url}/chat", turn))

    def _fill_store(self) -> None:
        """With real headers and no rows, which start-up does not read."""
        folder, namespace = next(self._mesh.folder.glob("workers/*/chunks-*")), os.urandom(NAME_BYTES)
        for number in range(_FULL_STORE_CHUNKS):
            if not (start := number % 100 * CHUNK_TOKENS):
                parent = namespace
            chunk = Chunk(namespace, parent, start, Tokens(os.urandom(CHUNK_TOKENS * TOKEN_BYTES)), 0, 0)
            writer, parent = ChunkWriter(folder, chunk), chunk.name
            with writer.drafting():
                writer.write_payload([])
                writer.commit()

    async def run(self, tokens: int) -> list[Row]:
        mesh, alone = self._mesh, ""
        progress("Timing requests")
        async with AsyncClient(join_address(LOOPBACK, mesh.grpc_port)) as grpc:
            for length in (_SHORT, tokens):
                await self._requests(length, grpc)
        await self._once("drain, with that state", alone, partial(mesh.take_out, 0))
        progress("Timing start-up, queries and commands")
        await mesh.stop()
        await self._once("up, until healthy", alone, mesh.start)
        await mesh.stop()
        self._fill_store()
        await self._once(f"up, with {_FULL_STORE_CHUNKS:,} chunks", alone, mesh.start)
        for path in _QUERIES:
            await self._time(f"GET {path}", alone, partial(self._client.read, mesh.url + path))
        url, model = f"--url={mesh.url}", str(mesh.setup.launch.model)
        for words in (("--help",), ("plan", model), ("status", url), ("cache", "ls", url)):
            name = " ".join(word for word in words if word not in (url, model))
            await self._time(f"kvmesh {name}", alone, partial(_command, *words))
        return self._samples.rows()
