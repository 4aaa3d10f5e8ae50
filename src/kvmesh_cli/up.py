"""`kvmesh up`: Redis, the indexer, the workers and the router as children of one process."""

import asyncio
import itertools
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import structlog

from kvmesh import rpc
from kvmesh.child import Child
from kvmesh.errors import SetupError
from kvmesh.folders import scratch_folder
from kvmesh.tasks import race, stop_signal
from kvmesh.trust import Trust, ensure_secret, is_loopback
from kvmesh_cli.crew import Crew
from kvmesh_cli.option_groups import Access
from kvmesh_cli.options import FAILURE_FILE, INDEXER_PORT, LOOPBACK
from kvmesh_indexer.service import reach_redis

log = structlog.get_logger()


@dataclass(frozen=True)
class UpSettings:
    crew: Crew
    data_dir: Path
    host: str
    port: int
    grpc_port: int
    access: Access = field(repr=False)
    # For clients.
    tls: Trust
    # Where other machines reach the indexer and the workers, if they may.
    fleet_host: str | None
    indexer_port: int | None
    # A running Redis's URL, or the program for a private one.
    redis: str | Path = field(repr=False)
    cache_bytes: int | None
    staging_bytes: int | None
    queue_limit: int
    queue_seconds: float
    grace_seconds: float
    log_level: str


@dataclass
class _Service:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] | None = None
    # Where one of our own services, which log for themselves, says why it cannot run. Another program's output is
    # shown only when it fails.
    failure_file: Path | None = None
    child: Child | None = None

    async def keep_running(self, ready: asyncio.Event) -> None:
        """Until the fleet is `ready`, a failure ends it."""
        backoff = 0.1
        while True:
            started = time.monotonic()
            self.child = await Child.start(self.command, env=self.environment, capture=not self.failure_file)
            reason = f"{self.name} exited with status {await self.child.wait()}\n{self.child.last_output()}".strip()
            if self.failure_file and self.failure_file.exists():
                reason = self.failure_file.read_text()
                self.failure_file.unlink()
            if not ready.is_set():
                raise SetupError(reason)
            log.error("restarting a service", name=self.name, reason=reason)
            backoff = 0.1 if time.monotonic() - started > 60 else min(30, 2 * backoff)
            await asyncio.sleep(backoff)

    async def stop(self, grace: float) -> None:
        if self.child:
            await self.child.stop(grace)


def _stages(settings: UpSettings, scratch: Path, token: str, indexer: tuple[str, int]) -> list[list[_Service]]:
    """The services, in the order in which they are stopped."""
    # Children get every option on their command line. Secrets go in the environment, which others cannot read.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVMESH_")}
    environment |= {"KVMESH_TOKEN": token, "KVMESH_LOG_LEVEL": settings.log_level}
    numbers = itertools.count()

    def service(name: str, options: Mapping[str, object], *rest: str, **variables: str) -> _Service:
        flags = [f"--{flag}={value}" for flag, value in options.items() if value is not None]
        command = [sys.executable, "-P", "-m", "kvmesh_cli", name, *flags, *rest]
        failure_file = scratch / f"failure-{next(numbers)}"
        return _Service(name, command, environment | variables | {FAILURE_FILE: str(failure_file)}, failure_file)

    crew, count, access = settings.crew, len(settings.crew.workers), settings.access
    common = {
        "indexer": rpc.join_address(*indexer),
        "queue-timeout": settings.queue_seconds,
        "grace": settings.grace_seconds,
    }
    router = service(
        "router",
        {
            **common,
            "host": settings.host,
            "port": settings.port,
            "grpc-port": settings.grpc_port,
            "workers": count,
            "keys-file": access.keys_file,
            "api-tls-cert": settings.tls.tls_cert,
            "api-tls-key": settings.tls.tls_key,
        },
        *(f"--allowed-host={name}" for name in access.allowed_host or ()),
        *(f"--cors-origin={origin}" for origin in access.cors_origin or ()),
        *(["--allow-keyless"] if access.allow_keyless else []),
        KVMESH_API_KEY=" ".join(access.api_key or ()),
        KVMESH_ADMIN_KEY=access.admin_key or "",
    )
    worker = {
        **common,
        "host": indexer[0],
        "workers": count,
        "cache-size": settings.cache_bytes and settings.cache_bytes // count,
        **({} if settings.staging_bytes is None else {"staging-size": settings.staging_bytes}),
        "queue-limit": settings.queue_limit,
    }
    workers = [
        service("worker", {**own, **worker, "data-dir": settings.data_dir / "workers" / name}, "--", *crew.engine_flags)
        for name, own in crew.workers.items()
    ]
    url, redis = settings.redis, []
    if isinstance(url, Path):
        (folder := settings.data_dir / "redis").mkdir(mode=0o700, exist_ok=True)
        socket, durable = scratch / "redis.sock", ("--dir", str(folder), "--appendonly", "yes", "--save", "")
        redis = [_Service("redis-server", [str(url), "--port", "0", "--unixsocket", str(socket), *durable])]
        url = f"unix://{socket}"
    index = service("indexer", {"host": indexer[0], "port": indexer[1]}, KVMESH_REDIS=url)
    return [[router], workers, [index], redis]


async def _until_healthy(url: str) -> None:
    # This is our own child, whose certificate names the address that its clients use.
    async with httpx.AsyncClient(verify=False, trust_env=False) as client:
        while True:
            with suppress(httpx.TransportError):
                if (await client.get(f"{url}/health")).is_success:
                    return
            await asyncio.sleep(0.05)


def _banner(settings: UpSettings, url: str, indexer: str) -> str:
    keyed = settings.access.api_key or settings.access.keys_file
    lines = [
        f"kvmesh serves {settings.crew.models} at {url}/v1, and gRPC on port {settings.grpc_port}. Try:",
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' \\",
        *(["    -H 'Authorization: Bearer YOUR_KEY' \\"] if keyed else []),
        """    -d '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 40}'""",
        f"The dashboard and a chat are at {url}/",
    ]
    if not (keyed or is_loopback(settings.host)):
        lines.append(f"Anyone who can reach port {settings.port} of this machine can use it: there is no key.")
    if settings.fleet_host:
        lines += [
            f"To add a machine, copy {settings.data_dir / 'token'} there and run:",
            f"  kvmesh worker --indexer {indexer} --advertise ITS_ADDRESS:50052 --token-file token --model ...",
        ]
    return "\n".join(lines)


async def run(settings: UpSettings) -> None:
    stop, ready = stop_signal(), asyncio.Event()
    if isinstance(settings.redis, str):
        await (await reach_redis(settings.redis)).aclose()
    fleet_host = settings.fleet_host or LOOPBACK
    indexer_port = settings.indexer_port or (INDEXER_PORT if settings.fleet_host else 0)
    indexer = fleet_host, rpc.check_port(fleet_host, indexer_port, "--indexer-port")
    print(f"{settings.crew.summary} Data: {settings.data_dir}", flush=True)

    async def announce() -> None:
        host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(settings.host, settings.host)
        url = f"{'https' if settings.tls.tls_cert else 'http'}://{rpc.join_address(host, settings.port)}"
        await _until_healthy(url)
        ready.set()
        print(_banner(settings, url, rpc.join_address(*indexer)), flush=True)
        await asyncio.Event().wait()

    with scratch_folder() as scratch:
        stages = _stages(settings, scratch, ensure_secret(settings.data_dir / "token"), indexer)

        async def stop_in_order(grace: float) -> None:
            for stage in stages:
                await asyncio.gather(*(service.stop(grace) for service in stage))

        try:
            await race(stop.wait(), announce(), *(each.keep_running(ready) for stage in stages for each in stage))
        finally:
            # A second Ctrl-C does not wait for requests and saves.
            stop.clear()
            await race(stop.wait(), stop_in_order(settings.grace_seconds + 30))
            await stop_in_order(0)
