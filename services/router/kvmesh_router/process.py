"""The router process."""

import ssl
from dataclasses import dataclass

import structlog
from aiohttp import web

from kvmesh import rpc
from kvmesh.tasks import race, stop_signal
from kvmesh.trust import Trust
from kvmesh_router.facade import Facade
from kvmesh_router.fleet import Fleet

log = structlog.get_logger()


@dataclass(frozen=True)
class RouterSettings:
    host: str
    port: int
    grpc_port: int
    allowed_hosts: tuple[str, ...]
    indexer: str
    trust: Trust
    # How many workers must have started before /health first turns 200.
    workers: int
    queue_seconds: float
    grace_seconds: float


def _tls(trust: Trust) -> ssl.SSLContext | None:
    if not trust.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(trust.tls_cert, trust.tls_key)
    return context


async def _report_health(server: rpc.Server, facade: Facade, fleet: Fleet) -> None:
    while True:
        seen = fleet.changed.changes
        if facade.healthy != server.serving:
            await server.set_serving(facade.healthy)
        await fleet.changed.wait(since=seen)


async def run(settings: RouterSettings) -> None:
    stop, trust = stop_signal(), settings.trust
    trust.check_listen(settings.host)
    rpc.check_port(settings.host, settings.port)
    rpc.check_port(settings.host, settings.grpc_port, "--grpc-port")
    async with (
        rpc.open_channel(settings.indexer, trust) as indexer,
        rpc.serve(settings.host, settings.grpc_port, trust, {}) as server,
    ):
        fleet = Fleet(indexer, trust)
        facade = Facade(
            fleet,
            allowed_hosts=(settings.host, *settings.allowed_hosts),
            workers=settings.workers,
            queue_seconds=settings.queue_seconds,
        )
        # aiohttp waits that long twice: for handlers to finish, and again after it has told them to.
        runner = web.AppRunner(
            facade.application(),
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=settings.grace_seconds / 4,
        )

        async def serve_http() -> None:
            await runner.setup()
            try:
                await web.TCPSite(runner, settings.host, settings.port, ssl_context=_tls(trust), backlog=1024).start()
                http, grpc = (rpc.join_address(settings.host, port) for port in (settings.port, server.port))
                log.info("listening", http=http, grpc=grpc)
                await stop.wait()
            finally:
                await runner.cleanup()

        await race(serve_http(), fleet.run(), _report_health(server, facade, fleet))
