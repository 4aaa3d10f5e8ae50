"""Other programs that do a part of kvmesh's job."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from kvmesh.rpc import check_port
from kvmesh_cli.bench.client import Client, Messages, Reply
from kvmesh_cli.bench.systems import Bare, BareEngine, Server, Setup, System
from kvmesh_cli.options import LOOPBACK


class SglangRouter(Bare):
    name = "sglang-router"
    ask = System.ask

    def __init__(self, setup: Setup, program: Path) -> None:
        super().__init__(setup)
        self._program, self._router = program, Server(setup.client)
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
        self._program, self._proxy, self._engine = program, Server(setup.client), BareEngine(setup)
        self.servers, self.url = [self._proxy, self._engine], self._proxy.url

    async def start(self, ram_cache: int | None = None) -> None:
        self.folder = folder = self.setup.folder / "hearth"
        folder.mkdir(exist_ok=True)
        await self._engine.run(ram_cache, slots=1, slot_dir=folder)
        place = ("--host", LOOPBACK, "--port", self._proxy.port, "--cache-dir", folder)
        await self._proxy.start([self._program, "serve", "--upstream", self._engine.url, *place])

    async def settle(self) -> None:
        """It saves after each reply, and does not tell when it has finished."""
        await asyncio.sleep(1)


class Endpoint:
    """Any OpenAI endpoint that is running already."""

    def __init__(self, client: Client, url: str, model: str) -> None:
        self.name, self._client, self._model = url, client, model

    async def ask(self, wave: Sequence[Messages], max_tokens: int) -> list[Reply]:
        return await asyncio.gather(
            *(self._client.attempt(self.name, messages, max_tokens, model=self._model) for messages in wave)
        )
