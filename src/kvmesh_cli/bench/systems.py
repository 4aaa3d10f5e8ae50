"""The systems that are compared. Each runs the same engines, and can be restarted or lose one of them."""

import asyncio
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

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


class Server:
    def __init__(self, setup: Setup) -> None:
        self.port = check_port(LOOPBACK, 0)
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.child: Child | None = None
        self._client = setup.client

    async def start(self, command: Sequence[object], ready_path: str = "/health") -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KVMESH_")}
        self.child = await Child.start(list(map(str, command)), env=environment, capture=True)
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
        super().__init__(setup)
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

    async def ask(self, wave: Sequence[Messages], max_tokens: int) -> list[Reply]:
        """Sends the requests all at once."""
        return await asyncio.gather(*(self.setup.client.chat(self.url, messages, max_tokens) for messages in wave))


class Mesh(System):
    name = "kvmesh"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.servers = [Server(setup)]
        self.url, self.data_dir = self.servers[0].url, setup.folder / "kvmesh"

    async def start(self, ram_cache: int | None = None) -> None:
        launch, server = self.setup.launch, self.servers[0]
        options = {
            "model": launch.model,
            "llama-server": launch.program,
            "redis-server": self.setup.redis_server,
            "workers": self.setup.engines,
            "slots": launch.slots,
            "ctx": launch.context,
            "threads": launch.threads,
            "port": server.port,
            "grpc-port": check_port(LOOPBACK, 0),
            "data-dir": self.data_dir,
            "staging-size": ram_cache,
        }
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        await server.start([sys.executable, "-P", "-m", "kvmesh_cli", "up", *flags, "--", *launch.user.words])

    async def workers(self) -> list[Any]:
        return list((await self.setup.client.call(f"{self.url}/admin/workers"))["workers"])

    async def order(self, engine: int, action: str) -> None:
        await self.setup.client.call(f"{self.url}/admin/workers/{(await self.workers())[engine]['id']}/{action}", {})

    async def take_out(self, engine: int) -> None:
        await self.order(engine, "drain")

    async def put_back(self, engine: int) -> None:
        await self.order(engine, "resume")

    def last_phases(self) -> dict[str, float]:
        """The seconds by phase that a worker logged for the last request."""
        child = self.servers[0].child
        lines = [line for line in child.last_output().splitlines() if '"event": "served"' in line] if child else []
        return dict(msgspec.json.decode(lines[-1])["seconds"])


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
        return await asyncio.gather(*map(self.setup.client.chat, urls, wave, [max_tokens] * len(wave)))


class SglangRouter(Bare):
    name = "sglang-router"
    ask = System.ask

    def __init__(self, setup: Setup, program: Path) -> None:
        super().__init__(setup)
        self._program, self._router = program, Server(setup)
        self.servers, self.url = [self._router, *self.engines], self._router.url

    async def start(self, ram_cache: int | None = None) -> None:
        await super().start(ram_cache)
        metrics = ("--prometheus-host", LOOPBACK, "--prometheus-port", check_port(LOOPBACK, 0))
        # Its default threshold, 64 requests, would never move one between engines with a few slots.
        policy = ("--policy", "cache_aware", "--balance-abs-threshold", 1, "--log-level", "warn")
        command = [self._program, "launch", "--host", LOOPBACK, "--port", self._router.port, *metrics, *policy]
        await self._router.start([*command, "--worker-urls", *(engine.url for engine in self.engines)])
        await self._settle()

    async def _workers(self) -> dict[str, str]:
        workers = (await self.setup.client.call(f"{self.url}/workers"))["workers"]
        return {worker["url"]: worker["id"] for worker in workers if worker["is_healthy"]}

    async def _settle(self) -> None:
        async with asyncio.timeout(120):
            while (await self._workers()).keys() != {engine.url for engine in self.in_service}:
                await asyncio.sleep(0.1)

    async def take_out(self, engine: int) -> None:
        await super().take_out(engine)
        worker = quote((await self._workers())[self.engines[engine].url], safe="")
        await self.setup.client.call(f"{self.url}/workers/{worker}", method="DELETE")
        await self._settle()

    async def put_back(self, engine: int) -> None:
        await super().put_back(engine)
        await self.setup.client.call(f"{self.url}/workers", {"url": self.engines[engine].url})
        await self._settle()


class Hearth(System):
    """It fronts one engine with one slot."""

    name = "hearth-llm"

    def __init__(self, setup: Setup, program: Path) -> None:
        super().__init__(setup)
        self._program, self._proxy, self._engine = program, Server(setup), BareEngine(setup)
        self.servers, self.url = [self._proxy, self._engine], self._proxy.url

    async def start(self, ram_cache: int | None = None) -> None:
        (folder := self.setup.folder / "hearth").mkdir(exist_ok=True)
        await self._engine.run(ram_cache, slots=1, slot_dir=folder)
        place = ("--host", LOOPBACK, "--port", self._proxy.port, "--cache-dir", folder)
        await self._proxy.start([self._program, "serve", "--upstream", self._engine.url, *place])
