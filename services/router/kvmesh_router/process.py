"""The router process."""

import asyncio
import logging
import ssl
from dataclasses import dataclass

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvmesh import rpc
from kvmesh.errors import SetupError
from kvmesh.tasks import race, stop_signal
from kvmesh.trust import Trust
from kvmesh_router import grpc_api
from kvmesh_router.access import Keys
from kvmesh_router.cache_routes import CacheRoutes
from kvmesh_router.conversations.routes import ConversationRoutes
from kvmesh_router.facade import Facade
from kvmesh_router.fleet import Fleet
from kvmesh_router.gateway import Gateway
from kvmesh_router.grpc_intake import Intake
from kvmesh_router.http_intake import Runner
from kvmesh_router.monitor import Monitor
from kvmesh_router.origins import Origins
from kvmesh_router.records.book import Book
from kvmesh_router.records.routes import RecordRoutes
from kvmesh_router.records.tally import Tally
from kvmesh_router.room import Room

log = structlog.get_logger()


@dataclass(frozen=True)
class RouterSettings:
    host: str
    port: int
    grpc_port: int
    keys: Keys
    origins: Origins
    # The certificate that clients see, if any.
    tls: Trust
    indexer: str
    trust: Trust
    # How many workers must have started before /health first turns 200.
    workers: int
    queue_seconds: float
    grace_seconds: float


def tls_context(trust: Trust) -> ssl.SSLContext | None:
    if not trust.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(trust.tls_cert, trust.tls_key)
    except OSError as error:
        cause = "they are not a PEM certificate and its key" if isinstance(error, ssl.SSLError) else error.strerror
        raise SetupError(f"cannot serve TLS with {trust.tls_cert} and {trust.tls_key}: {cause}") from None
    return context


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp's report of a malformed request quotes it, and so may quote a key or a prompt."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


async def _report_health(server: rpc.Server, monitor: Monitor, fleet: Fleet) -> None:
    while True:
        seen = fleet.changed.changes
        if monitor.healthy != server.serving:
            await server.set_serving(monitor.healthy)
        await fleet.changed.wait(since=seen)


async def run(settings: RouterSettings) -> None:
    stop, tls = stop_signal(), tls_context(settings.tls)
    rpc.check_port(settings.host, settings.port)
    rpc.check_port(settings.host, settings.grpc_port, "--grpc-port")
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    async with rpc.open_channel(settings.indexer, settings.trust) as indexer:
        fleet = Fleet(indexer, settings.trust)
        gateway = Gateway(fleet, settings.queue_seconds)
        tally, room = Tally(), Room()
        book = Book(indexer, fleet, tally)
        facade = Facade(fleet, gateway, settings.keys, settings.origins, book)
        conversations = ConversationRoutes(indexer, fleet, gateway, settings.queue_seconds)
        monitor = Monitor(indexer, fleet, book, tally, conversations.active, workers=settings.workers)
        areas = monitor, conversations, RecordRoutes(book, settings.keys), CacheRoutes(fleet, settings.keys, book)
        services = grpc_api.services(fleet, gateway, settings.keys, book)
        # aiohttp waits that long twice: for handlers to finish, and again after it has told them to.
        runner = Runner(facade.application(*(area.routes() for area in areas)), room, settings.grace_seconds / 4)

        async def serve(server: rpc.Server) -> None:
            await runner.setup()
            try:
                await web.TCPSite(runner, settings.host, settings.port, ssl_context=tls, backlog=1024).start()
                http, grpc = (rpc.join_address(settings.host, port) for port in (settings.port, server.port))
                log.info("listening", http=http, grpc=grpc)
                await stop.wait()
            finally:
                await asyncio.gather(runner.cleanup(), server.stop(settings.grace_seconds / 2))
                await book.close()

        async with rpc.serve(settings.host, settings.grpc_port, settings.tls, services, public=Intake(room)) as server:
            await race(serve(server), fleet.run(), book.run(), _report_health(server, monitor, fleet))
