"""The routes that programs watch: /health, /metrics and /pool/status."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import grpc
import msgspec
import psutil
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Gauge, generate_latest

from kvmesh import metrics
from kvmesh.errors import Unavailable
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.indexer_pb2 import Metrics, ScrapeRequest
from kvmesh.v1.indexer_pb2_grpc import IndexerStub
from kvmesh_router.fleet import Fleet, Link
from kvmesh_router.handlers import JSON, RETRY_SOON, json_response
from kvmesh_router.records.book import Book
from kvmesh_router.records.tally import Tally

HEALTH_PATHS = ("/health", "/v1/health")
# Counts of conversations come from Redis. If they take longer than this, the last ones are given.
_HEALTH_SECONDS = 0.1
_SCRAPE_SECONDS = 2

CountSessions = Callable[[], Awaitable[dict[str, int]]]


def _busy(link: Link) -> bool:
    return link.connected and any(slot.busy for slot in link.status.slots)


class Monitor:
    def __init__(
        self, indexer: grpc.aio.Channel, fleet: Fleet, book: Book, tally: Tally, active: CountSessions, *, workers: int
    ) -> None:
        """`/health` first turns 200 when `workers` workers have started."""
        self._indexer = IndexerStub(indexer)
        self._fleet = fleet
        self._book = book
        self._tally = tally
        self._active = active
        self._awaited_workers = workers
        self._started = time.monotonic()
        self._sessions: dict[str, int] = {}
        self._counting: asyncio.Task[None] | None = None
        self._up = Gauge("kvmesh_up", "Whether it answered.", ("service", "worker"), registry=tally.registry)

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(path, self._health) for path in HEALTH_PATHS),
            web.get("/metrics", self._metrics),
            web.get("/pool/status", self._pool),
        ]

    @property
    def healthy(self) -> bool:
        links = [link for link in self._fleet.links.values() if link.connected]
        if sum(link.status.state != pb.STATE_STARTING for link in links) >= self._awaited_workers:
            self._awaited_workers = 0
        return not self._awaited_workers and any(link.ready for link in links)

    async def _count_sessions(self, patience: float) -> dict[str, int]:
        async def count() -> None:
            self._sessions = await self._active()

        if not self._counting or self._counting.done():
            self._counting = asyncio.create_task(count())
        await asyncio.wait([self._counting], timeout=patience)
        return self._sessions

    @property
    def _engines(self) -> int:
        return max(len(self._fleet.links), self._awaited_workers)

    @property
    def _uptime(self) -> float:
        return round(time.monotonic() - self._started, 1)

    async def _vitals(self, patience: float) -> dict[str, float]:
        sessions, links = await self._count_sessions(patience), self._fleet.links.values()
        memory = psutil.Process().memory_info().rss + sum(link.status.memory_bytes for link in links if link.connected)
        return {
            "engines_ready": sum(link.ready for link in links),
            "active_sessions": sum(sessions.values()),
            "process_ram_mb": round(memory / 1e6, 1),
            "system_ram_used_pct": psutil.virtual_memory().percent,
        }

    async def _health(self, _request: web.Request) -> web.Response:
        vitals = await self._vitals(_HEALTH_SECONDS) | {"engines_total": self._engines, "uptime_seconds": self._uptime}
        if self.healthy:
            return json_response({"status": "ok", **vitals})
        error = Unavailable("no worker is ready yet")
        response = json_response({"status": "starting", **vitals, **msgspec.json.decode(error.body())}, error.status)
        response.headers.update(RETRY_SOON)
        return response

    async def _pool(self, _request: web.Request) -> web.Response:
        sessions = await self._count_sessions(_SCRAPE_SECONDS)
        engines = [
            {
                "id": number,
                "worker": worker,
                "pid": link.status.engine_pid or None,
                "sessions": sessions.get(worker, 0),
                "busy": _busy(link),
                "ready": link.ready,
            }
            for number, (worker, link) in enumerate(sorted(self._fleet.links.items()))
        ]
        return json_response({"n_engines": self._engines, "sessions": sum(sessions.values()), "engines": engines})

    async def _metrics(self, request: web.Request) -> web.Response:
        if request.query.get("format") != "json" and JSON not in request.headers.get("Accept", "").lower():
            return web.Response(body=await self._prometheus(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
        tally = self._tally
        return json_response(
            {
                **await self._vitals(_SCRAPE_SECONDS),
                "total_requests": tally.requests,
                "total_tokens": tally.generated_tokens,
                "total_errors": tally.errors,
                "avg_tps": round(tally.generated_tokens / (tally.answering_seconds or 1), 2),
                "n_engines": self._engines,
                "engines_busy": sum(map(_busy, self._fleet.links.values())),
                "uptime_s": self._uptime,
            }
        )

    async def _prometheus(self) -> bytes:
        async def scrape(stub: grpc.aio.UnaryUnaryMultiCallable[ScrapeRequest, Metrics]) -> Metrics:
            try:
                metadata = self._fleet.metadata()
                return await stub(ScrapeRequest(), metadata=metadata, timeout=_SCRAPE_SECONDS)
            except grpc.aio.AioRpcError:
                return Metrics()

        with suppress(TimeoutError):
            await asyncio.wait_for(self._book.settle(), _SCRAPE_SECONDS)
        stubs = {("worker", worker): link.stub.Scrape for worker, link in self._fleet.links.items()}
        stubs["indexer", ""] = self._indexer.Scrape
        scraped = await asyncio.gather(*map(scrape, stubs.values()))
        self._up.clear()
        for labels, answer in zip(stubs, scraped, strict=True):
            self._up.labels(*labels).set(bool(answer.families))
        return await asyncio.to_thread(generate_latest, metrics.Merged([metrics.pack(self._tally.registry), *scraped]))
