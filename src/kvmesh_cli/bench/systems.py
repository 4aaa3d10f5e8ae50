"""The systems that are compared. Each runs the same engines, and can be restarted or lose one of them."""

import asyncio
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvmesh.child import Child
from kvmesh.errors import SetupError
from kvmesh.rpc import check_port
from kvmesh_cli.bench.client import Client, Messages, Reply
from kvmesh_cli.options import LOOPBACK
from kvmesh_worker.llama.flags import Launch


@dataclass(frozen=True)
class Setup:
    client: Client
    launch: Launch
    redis_server: Path
    folder: Path
    # In memory where the system has that.
    scratch: Path
    engines: int = 1


def kvmesh(command: str, options: Mapping[str, object]) -> list[str]:
    flags = (f"--{name}={value}" for name, value in options.items() if value is not None)
    return [sys.executable, "-P", "-m", "kvmesh_cli", command, *flags]


async def start_child(command: Sequence[object]) -> Child:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVMESH_")}
    return await Child.start(list(map(str, command)), env=environment, capture=True)


class Server:
    def __init__(self, client: Client) -> None:
        self.port = check_port(LOOPBACK, 0)
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.child: Child | None = None
        self._client = client

    async def start(self, command: Sequence[object], ready_path: str = "/health") -> None:
        self.child = await start_child(command)
        while not await self._client.answers(self.url + ready_path):
            if not self.child.running:
                await self.child.wait()
                raise SetupError(f"{command[0]} did not start:\n{self.child.last_output()}")
            await asyncio.sleep(0.05)

    async def stop(self) -> None:
        if self.child:
            await self.child.stop(grace=120)


class BareEngine(Server):
    """llama-server with the sizes that kvmesh gives it, and otherwise its defaults, the RAM cache included."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.client)
        self._setup = setup

    async def run(
        self, ram_cache: int | None = None, *, slots: int | None = None, slot_dir: Path | None = None
    ) -> None:
        launch, slots = self._setup.launch, slots or self._setup.launch.slots
        sizes = ("-t", launch.threads, "-np", slots, "-c", slots * launch.context, "--no-kv-unified")
        cache = () if ram_cache is None else ("--cache-ram", ram_cache >> 20)
        place = ("--host", LOOPBACK, "--port", self.port, "--slot-save-path", slot_dir or self._setup.scratch)
        await self.start([launch.program, "-m", launch.model, *sizes, *cache, *place, *launch.user.words])

    async def slot_action(self, slot: int, action: str, file: str = "") -> Any:
        return await self._client.call(f"{self.url}/slots/{slot}?action={action}", {"filename": file})

    async def tokens(self, messages: Messages) -> list[int]:
        prompt = (await self._client.call(f"{self.url}/apply-template", {"messages": messages}))["prompt"]
        return list(
            (await self._client.call(f"{self.url}/tokenize", {"content": prompt, "add_special": True}))["tokens"]
        )


class System:
    name: str
    url: str
    # Where it keeps state on disk, if it does.
    folder: Path | None = None

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.servers: list[Server] = []

    async def start(self, ram_cache: int | None = None) -> None:
        """`ram_cache` limits the memory in which each engine's idle conversations are kept."""
        raise NotImplementedError

    async def stop(self) -> None:
        for server in self.servers:
            await server.stop()

    async def take_out(self, engine: int) -> None:
        raise NotImplementedError

    async def put_back(self, engine: int) -> None:
        raise NotImplementedError

    async def settle(self) -> None:
        """Returns once it has finished saving and storing."""

    async def ask(self, wave: Sequence[Messages], max_tokens: int) -> list[Reply]:
        """Sends the requests all at once."""
        return await asyncio.gather(*(self.setup.client.attempt(self.url, messages, max_tokens) for messages in wave))


class Mesh(System):
    name = "kvmesh"
    folder: Path

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.servers = [Server(setup.client)]
        self.url, self.folder = self.servers[0].url, setup.folder / "kvmesh"

    async def start(self, ram_cache: int | None = None) -> None:
        launch = self.setup.launch
        options = {
            "model": launch.model,
            "llama-server": launch.program,
            "workers": self.setup.engines,
            "slots": launch.slots,
            "ctx": launch.context,
            "threads": launch.threads,
            "staging-size": ram_cache,
        }
        await self._up(options, *launch.user.words)

    async def _up(self, options: Mapping[str, object], *engine_flags: str) -> None:
        server, self.grpc_port = self.servers[0], check_port(LOOPBACK, 0)
        own = {"redis-server": self.setup.redis_server, "port": server.port, "grpc-port": self.grpc_port}
        await server.start([*kvmesh("up", {**options, **own, "data-dir": self.folder}), "--", *engine_flags])

    async def workers(self) -> list[Any]:
        return list((await self.setup.client.call(f"{self.url}/admin/workers"))["workers"])

    async def order(self, engine: int, action: str) -> None:
        await self.setup.client.call(f"{self.url}/admin/workers/{(await self.workers())[engine]['id']}/{action}", {})

    async def take_out(self, engine: int) -> None:
        await self.order(engine, "drain")

    async def put_back(self, engine: int) -> None:
        await self.order(engine, "resume")

    async def settle(self) -> None:
        while any(worker["unsaved_tokens"] for worker in await self.workers()):
            await asyncio.sleep(0.1)
        await self.setup.client.call(f"{self.url}/admin/cache")
        await asyncio.sleep(0.3)

    async def last_phases(self) -> dict[str, float]:
        (record,) = (await self.setup.client.call(f"{self.url}/admin/requests?limit=1"))["requests"]
        return dict(record["seconds"])


class AttachedMesh(Mesh):
    """kvmesh in front of a llama-server like the one that it is compared with."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._engine = BareEngine(setup)
        self.servers.append(self._engine)

    async def start(self, ram_cache: int | None = None) -> None:
        await self._engine.run(ram_cache)
        await self._up({"attach": self._engine.url, "slot-dir": self.setup.scratch})


class Bare(System):
    """One engine, or several among which a conversation keeps to its own for as long as that is there."""

    name = "llama-server"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.engines = [BareEngine(setup) for _ in range(setup.engines)]
        self.servers, self.url = list(self.engines), self.engines[0].url
        self.in_service = list(self.engines)
        self._homes: dict[str, int] = {}

    async def start(self, ram_cache: int | None = None) -> None:
        await asyncio.gather(*(engine.run(ram_cache) for engine in self.engines))

    async def take_out(self, engine: int) -> None:
        self.in_service.remove(self.engines[engine])

    async def put_back(self, engine: int) -> None:
        self.in_service.insert(engine, self.engines[engine])

    async def ask(self, wave: Sequence[Messages], max_tokens: int) -> list[Reply]:
        homes = [self._homes.setdefault(str(messages[:2]), len(self._homes)) for messages in wave]
        urls = [self.in_service[home % len(self.in_service)].url for home in homes]
        return await asyncio.gather(*map(self.setup.client.attempt, urls, wave, [max_tokens] * len(wave), strict=True))
