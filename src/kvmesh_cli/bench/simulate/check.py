"""Runs a small slice of a trace on a real `kvmesh up`, so that the simulator can be held against it."""

import asyncio
import math
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import aiohttp
import msgspec
import numpy as np

from kvmesh.errors import SetupError
from kvmesh.trust import Trust, read_secret
from kvmesh_cli.bench.client import Client, Prose
from kvmesh_cli.bench.report import progress
from kvmesh_cli.bench.simulate.rates import Speeds, worker_speeds
from kvmesh_cli.bench.simulate.replay import Fleet, Outcome, pause, quota_for, stretch_for
from kvmesh_cli.bench.simulate.trace import Request
from kvmesh_cli.bench.systems import Mesh, Setup
from kvmesh_worker.llama.flags import Launch

WORKERS = 2
_LONGEST_PROMPT = 4096
_MOST_TURNS = 6
_WARM_UP_REQUESTS = 12
_SMALL_STAGING = 1 << 20


@dataclass(frozen=True)
class RealRun:
    # In the model's own token ids.
    trace: list[Request]
    fleet: Fleet
    stretch: float
    outcome: Outcome


def _relinked(requests: list[tuple[Request, Request]]) -> list[Request]:
    """Of pairs of a request and its changed copy, the copies, each following the copy of what its original followed."""
    copies: dict[Request, Request] = {}
    for original, copy in requests:
        copies[original] = replace(copy, follows=copies[original.follows] if original.follows else None)
    return list(copies.values())


def small_slice(trace: list[Request], requests: int) -> list[Request]:
    """The first turns of the first conversations, with shorter blocks, and replies shortened in proportion."""
    conversations: defaultdict[Request, list[Request]] = defaultdict(list)
    openers: dict[Request, Request] = {}
    for request in trace:
        openers[request] = openers[request.follows] if request.follows else request
        conversations[openers[request]].append(request)
    chosen = [request for turns in conversations.values() for request in turns[:_MOST_TURNS]][:requests]
    scale = min(1, _LONGEST_PROMPT / max(request.prompt_tokens for request in chosen))

    def shortened(request: Request) -> Request:
        block = max(1, int(request.block_tokens * scale))
        prompt, reply, reusable = (
            -(-tokens * block // request.block_tokens)
            for tokens in (request.prompt_tokens, request.reply_tokens, request.reusable)
        )
        return replace(
            request, prompt_tokens=prompt, reply_tokens=reply, block_tokens=block, reusable=min(reusable, prompt - 1)
        )

    return _relinked([(request, shortened(request)) for request in sorted(chosen, key=lambda request: request.at)])


def _spelled(trace: list[Request], vocabulary: list[int], seed: int) -> list[Request]:
    chance = random.Random(seed)
    tokens: defaultdict[int, int] = defaultdict(lambda: chance.choice(vocabulary))
    return _relinked([(each, replace(each, ids=np.array([tokens[id] for id in each.ids], "<i4"))) for each in trace])


class _Player:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self.outcome = Outcome()

    async def send(self, request: Request) -> None:
        prompt = request.sequence()[: request.prompt_tokens].ids()
        fields = {"max_tokens": request.reply_tokens, "ignore_eos": True, "temperature": 0, "stream": True}
        sent, first, timings = time.perf_counter(), None, None
        async with self._session.post(f"{self._url}/v1/completions", json={"prompt": prompt, **fields}) as response:
            if not response.ok:
                raise SetupError(f"kvmesh answered {response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data: {"):
                    first = first or time.perf_counter()
                    timings = msgspec.json.decode(line[6:]).get("timings", timings)
        if not (first and timings):
            raise SetupError("a stream from kvmesh broke off")
        self.outcome.first_token_seconds.append(first - sent)
        self.outcome.reused_tokens += timings["cache_n"]

    async def play(self, trace: list[Request], stretch: float, answered: Request | None = None) -> None:
        async def turn(request: Request) -> None:
            await asyncio.sleep(pause(request, trace[0].at, stretch))
            await self.send(request)
            await self.play(trace, stretch, request)

        await asyncio.gather(*(turn(request) for request in trace if request.follows is answered))


class _Mesh(Mesh):
    quota = math.inf

    async def _up(self, options: Mapping[str, object], *engine_flags: str) -> None:
        # Saved files that stay in memory would be a second cache beside a small store.
        sizes = (
            {"cache-size": WORKERS * int(self.quota), "staging-size": _SMALL_STAGING} if self.quota < math.inf else {}
        )
        await super()._up({**options, **sizes}, *engine_flags)

    async def speeds(self) -> Speeds:
        busiest = max(await self.workers(), key=lambda worker: sum(worker["slot_tokens"]))
        return await worker_speeds(busiest["address"], Trust(read_secret(self.folder / "token")))


@asynccontextmanager
async def _running(client: Client, launch: Launch, redis_server: Path, quota: float) -> AsyncIterator[_Mesh]:
    with tempfile.TemporaryDirectory(prefix="kvmesh-bench-", dir="/var/tmp") as folder:
        mesh = _Mesh(Setup(client, launch, redis_server, Path(folder), Path(folder), WORKERS))
        mesh.quota = quota
        try:
            await mesh.start()
            yield mesh
        finally:
            await mesh.stop()


async def run_for_real(trace: list[Request], launch: Launch, redis_server: Path, load: float, disk: float) -> RealRun:
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
    running = partial(_running, client := Client(session), launch, redis_server)
    async with session, AsyncExitStack() as stack:
        mesh = await stack.enter_async_context(running(math.inf))
        text = await client.call(f"{mesh.url}/tokenize", {"content": Prose(1).passage(1000)})
        vocabulary = sorted(set(text["tokens"]))
        progress("measuring rates, which set the pace and the disk's size")
        for request in _spelled(trace[:_WARM_UP_REQUESTS], vocabulary, seed=1):
            await _Player(session, mesh.url).send(request)
        speeds, trace = await mesh.speeds(), _spelled(trace, vocabulary, seed=2)
        fleet = Fleet(WORKERS, launch.slots, speeds, quota_for(trace, speeds, disk) / WORKERS)
        if fleet.quota < math.inf:
            await stack.aclose()
            mesh = await stack.enter_async_context(running(fleet.quota))
        progress("running the slice")
        await (player := _Player(session, mesh.url)).play(trace, stretch := stretch_for(trace, fleet, load))
        return RealRun(trace, replace(fleet, speeds=await mesh.speeds()), stretch, player.outcome)
