"""The commands that run services. Each imports its service when it runs, so that the others start quickly."""

import functools
import inspect
import os
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop
from platformdirs import user_data_path

from kvmesh.errors import SetupError
from kvmesh.logs import configure_logs
from kvmesh.trust import is_loopback, read_secret
from kvmesh_cli import options as o
from kvmesh_cli.option_groups import Access, Credentials, Engines, grouped
from kvmesh_cli.options import option
lazy from kvmesh_router.access import Keys


def _keys(access: Access, host: str) -> Keys:
    keys = Keys.load(access.api_key or (), access.keys_file, access.admin_key)
    keys.check_listen(host, allow_keyless=access.allow_keyless)
    return keys


@grouped
def up(
    engines: Engines,
    access: Access,
    host: o.Host = o.LOOPBACK,
    port: Annotated[int | None, o.port_option("port", "The HTTP port.", show_default=str(o.HTTP_PORT))] = None,
    grpc_port: o.GrpcPort = None,
    tls_cert: Annotated[
        Path | None, o.path_option("tls-cert", "Serve clients over TLS, with this PEM certificate.")
    ] = None,
    tls_key: o.TlsKey = None,
    workers: Annotated[
        int | None, option("workers", "Engines to run, each with its own store.", min=1, show_default="1")
    ] = None,
    data_dir: Annotated[
        Path | None,
        o.path_option(
            "data-dir", "Where the cache and the conversations are kept.", "DIR", show_default="your data folder"
        ),
    ] = None,
    cache_size: o.CacheSize = None,
    staging_size: o.StagingSize = None,
    redis: Annotated[str | None, option("redis", "Use this running Redis or Valkey.", metavar="URL")] = None,
    redis_server: Annotated[
        str | None, option("redis-server", "The program for a private Redis.", show_default="on PATH, or installed")
    ] = None,
    fleet_host: Annotated[
        str | None, option("fleet-host", "Let other machines join, at this address of this one.")
    ] = None,
    indexer_port: Annotated[
        int | None,
        o.port_option("indexer-port", "The indexer's port.", show_default="50051 with --fleet-host, else any"),
    ] = None,
    queue_limit: o.QueueLimit = o.QUEUE_LIMIT,
    queue_timeout: o.QueueTimeout = o.QUEUE_SECONDS,
    grace: o.Grace = o.GRACE_SECONDS,
    log_level: o.LogLevel = o.Level.INFO,
) -> None:
    """Run everything on this machine: Redis, the indexer, the workers and the router."""
    from kvmesh.folders import data_folder
    from kvmesh.rpc import check_port
    from kvmesh_cli.attach import spare_port
    from kvmesh_cli.engine_choice import Choice
    from kvmesh_cli.provision import programs
    from kvmesh_cli.up import UpSettings, run
    from kvmesh_router.process import tls_context

    configure_logs("up", log_level)
    choice = Choice.of(engines, workers, os.environ)
    if (attached := choice.attached) and choice.workers > 1:
        raise SetupError("each attached server gets one worker for each model: repeat --attach instead of --workers")
    port = port or (attached.port if attached else None) or o.HTTP_PORT
    grpc_port = o.grpc_port(port, grpc_port or (spare_port(host, port + 1) if attached else None))
    # The router would find these mistakes too, but only after the model has been fetched.
    _keys(access, host)
    tls_context(tls := o.trust(None, None, tls_cert, tls_key, None))
    check_port(host, port, "--port")
    check_port(host, grpc_port, "--grpc-port")
    if fleet_host:
        o.check_reachable(fleet_host, "--fleet-host")
    with data_folder(data_dir or user_data_path("kvmesh")) as folder:
        settings = UpSettings(
            crew=choice.crew(),
            data_dir=folder,
            host=host,
            port=port,
            grpc_port=grpc_port,
            access=access,
            tls=tls,
            fleet_host=fleet_host,
            indexer_port=indexer_port,
            redis=redis or programs.redis_server(redis_server),
            cache_bytes=cache_size,
            staging_bytes=staging_size,
            queue_limit=queue_limit,
            queue_seconds=queue_timeout,
            grace_seconds=grace,
            log_level=log_level,
        )
        uvloop.run(run(settings))


@grouped
@functools.wraps(inspect.unwrap(up))
def doctor(**options: Any) -> None:
    from kvmesh_cli.doctor.command import run

    if not run(options):
        raise typer.Exit(1)


@grouped
def router(
    access: Access,
    host: o.Host = o.LOOPBACK,
    port: o.HttpPort = o.HTTP_PORT,
    grpc_port: o.GrpcPort = None,
    api_tls_cert: Annotated[
        Path | None, o.path_option("api-tls-cert", "The certificate that clients see.", show_default="--tls-cert")
    ] = None,
    api_tls_key: Annotated[Path | None, o.path_option("api-tls-key", "Its private key.")] = None,
    indexer: o.Indexer = o.INDEXER,
    workers: Annotated[int, option("workers", "Workers that must start before /health turns 200.", min=1)] = 1,
    queue_timeout: o.QueueTimeout = o.QUEUE_SECONDS,
    grace: o.Grace = o.GRACE_SECONDS,
    *,
    credentials: Credentials,
    tls_ca: o.TlsCa = None,
    log_level: o.LogLevel = o.Level.INFO,
) -> None:
    """Run a router: the HTTP and gRPC APIs in front of the workers."""
    from kvmesh_router.origins import Origins
    from kvmesh_router.process import RouterSettings, run

    configure_logs("router", log_level)
    trust = credentials.trust(tls_ca)
    trust.check_listen(host)
    keys = _keys(access, host)
    if bool(api_tls_cert) != bool(api_tls_key):
        raise SetupError("--api-tls-cert and --api-tls-key must be given together")
    settings = RouterSettings(
        host=host,
        port=port,
        grpc_port=o.grpc_port(port, grpc_port),
        keys=keys,
        origins=Origins((host, *(access.allowed_host or ())), access.cors_origin or ()),
        tls=o.trust(None, None, api_tls_cert or trust.tls_cert, api_tls_key or trust.tls_key, None),
        indexer=indexer,
        trust=trust,
        workers=workers,
        queue_seconds=queue_timeout,
        grace_seconds=grace,
    )
    uvloop.run(run(settings))


@grouped
def indexer(
    host: o.Host = o.LOOPBACK,
    port: Annotated[int, o.port_option("port", "The gRPC port.")] = o.INDEXER_PORT,
    redis: Annotated[
        str, option("redis", "Redis or Valkey, or any node of a cluster.", metavar="URL")
    ] = "redis://127.0.0.1:6379",
    redis_password_file: Annotated[Path | None, o.path_option("redis-password-file", "Holds its password.")] = None,
    *,
    credentials: Credentials,
    log_level: o.LogLevel = o.Level.INFO,
) -> None:
    """Run an indexer: it knows which worker holds which prefix."""
    from kvmesh_indexer.service import IndexerSettings, run

    configure_logs("indexer", log_level)
    password = read_secret(redis_password_file) if redis_password_file else None
    uvloop.run(run(IndexerSettings(host, port, credentials.trust(), redis, password)))


@grouped
def worker(
    engines: Engines,
    indexer: o.Indexer = o.INDEXER,
    advertise: Annotated[
        str | None,
        option("advertise", "Where routers and other workers reach it.", parser=o.parse_address, metavar="HOST:PORT"),
    ] = None,
    host: Annotated[
        str | None, option("host", "The address to listen on.", show_default="all with --advertise, else 127.0.0.1")
    ] = None,
    port: Annotated[
        int | None, o.port_option("port", "The gRPC port.", show_default="that of --advertise, else any")
    ] = None,
    workers: Annotated[int, option("workers", "Workers that share this machine, for the default sizes.", min=1)] = 1,
    data_dir: Annotated[
        Path | None, o.path_option("data-dir", "This worker's own folder.", "DIR", show_default="in your data folder")
    ] = None,
    cache_size: o.CacheSize = None,
    staging_size: o.StagingSize = None,
    queue_limit: o.QueueLimit = o.QUEUE_LIMIT,
    queue_timeout: o.QueueTimeout = o.QUEUE_SECONDS,
    grace: o.Grace = o.GRACE_SECONDS,
    *,
    credentials: Credentials,
    tls_ca: o.TlsCa = None,
    log_level: o.LogLevel = o.Level.INFO,
) -> None:
    """Run a worker: one engine with its chunk store."""
    from kvmesh_cli.engine_choice import Choice
    from kvmesh_worker.process import WorkerSettings, run

    configure_logs("worker", log_level)
    trust = credentials.trust(tls_ca)
    public_host, _, public_port = advertise.rpartition(":") if advertise else (host or o.LOOPBACK, "", "0")
    o.check_reachable(public_host, "--advertise")
    everywhere = "::" if public_host.startswith("[") else "0.0.0.0"
    host = host or (public_host.strip("[]") if is_loopback(public_host) else everywhere)
    trust.check_listen(host)
    sources, planned_staging = Choice.of(engines, workers, {}).sources()
    if len(sources) > 1:
        raise SetupError("a worker serves one model of one server: give one --attach, and choose with --model")
    settings = WorkerSettings(
        launch=sources[0],
        data_dir=data_dir or user_data_path("kvmesh") / "worker",
        host=host,
        port=port or int(public_port),
        advertise=advertise,
        indexer=indexer,
        trust=trust,
        neighbours=workers,
        cache_bytes=cache_size,
        staging_bytes=planned_staging if staging_size is None else staging_size,
        queue_limit=queue_limit,
        queue_seconds=queue_timeout,
        grace_seconds=grace,
    )
    uvloop.run(run(settings))
