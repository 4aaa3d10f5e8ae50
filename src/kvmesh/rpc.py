"""gRPC servers and channels as every service makes them: token, TLS, health, reflection, request ids and traces."""

import asyncio
import errno
import hmac
import inspect
import os
import re
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvmesh import traces
from kvmesh.errors import SetupError
from kvmesh.logs import REQUEST_ID_HEADER, bind_request_id, current_request_id
from kvmesh.trust import Trust

MAX_BODY_BYTES = 100 << 20  # llama-server's own limit

# Between services a body travels with its tokens.
_MAX_INTERNAL_BYTES = 2 * MAX_BODY_BYTES
_MAX_RECEIVED = "grpc.max_receive_message_length"
_OPTIONS = [
    # Pings find a frozen or unplugged peer, which would otherwise hang its streams for ever.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER_OPTIONS = [*_OPTIONS, ("grpc.so_reuseport", 0), ("grpc.http2.max_ping_strikes", 0)]
_CHANNEL_OPTIONS = [
    *_OPTIONS,
    (_MAX_RECEIVED, _MAX_INTERNAL_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    # Each channel gets a connection of its own, so that chunks never queue in front of tokens.
    ("grpc.use_local_subchannel_pool", 1),
    # A proxy from the environment must not see the fleet's traffic.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
_OPEN_SERVICES = ("/grpc.health.", "/grpc.reflection.")
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)

Context = grpc.aio.ServicerContext[Any, Any]
# Full names of services, and functions that add them to a server.
Services = Mapping[str, Callable[[grpc.aio.Server], None]]
# Given a method's name, what to wrap a call of it in.
Around = Callable[[str], AbstractContextManager[object]]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def open_channel(address: str, trust: Trust) -> grpc.aio.Channel:
    if trust.tls_cert or trust.tls_ca:
        roots = trust.tls_ca.read_bytes() if trust.tls_ca else None
        return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(roots), _CHANNEL_OPTIONS)
    return grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)


def call_metadata(trust: Trust) -> tuple[tuple[str, str], ...]:
    metadata = ("authorization", f"Bearer {trust.token}"), (REQUEST_ID_HEADER, current_request_id())
    return (*metadata, (traces.HEADER, parent)) if (parent := traces.traceparent()) else metadata


def headers_of(context: Context) -> dict[str, str]:
    return {key: str(value) for key, value in context.invocation_metadata() or ()}


def begin_request(headers: Mapping[str, str]) -> None:
    """Gives a client's request its trace and its id: the client's own, if that is fit for a log."""
    traces.adopt(headers.get(traces.HEADER, ""))
    given = headers.get(REQUEST_ID_HEADER, "")
    bind_request_id(given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8))


def adopt_request_id(context: Context) -> str:
    """Makes the caller's request id and trace this task's, for its logs and its own calls."""
    headers = headers_of(context)
    # A call that is being traced has a span of its own already.
    if not traces.traceparent():
        traces.adopt(headers.get(traces.HEADER, ""))
    if request_id := headers.get(REQUEST_ID_HEADER, ""):
        bind_request_id(request_id)
    return request_id


def check_port(host: str, port: int, option: str = "--port") -> int:
    """Returns the port, or a free one for 0. gRPC's own error for a busy port does not name the cause."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        with socket.create_server((host, port), family=family) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        remedy = f". Choose another {option}." if error.errno == errno.EADDRINUSE else ""
        raise SetupError(f"cannot listen on {join_address(host, port)}: {cause}" + remedy) from error


async def is_serving(channel: grpc.aio.Channel) -> bool:
    stub: Any = health_pb2_grpc.HealthStub(channel)
    try:
        response = await stub.Check(health_pb2.HealthCheckRequest(), timeout=3)
    except grpc.aio.AioRpcError:
        return False
    return bool(response.status == health_pb2.HealthCheckResponse.SERVING)


class _RequireToken(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        given = str(dict(details.invocation_metadata).get("authorization", "")).encode()
        if details.method.startswith(_OPEN_SERVICES) or hmac.compare_digest(given, self._expected):
            return await continuation(details)
        return grpc.unary_unary_rpc_method_handler(self._refuse)

    @staticmethod
    async def _refuse(_request: object, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the fleet's token is missing or wrong")


class _Observe(grpc.aio.ServerInterceptor):
    """Runs each call inside `around`, and inside a span if its caller has one."""

    def __init__(self, around: Around | None) -> None:
        self._around = around or nullcontext

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        behaviour = handler and (handler.unary_unary or handler.unary_stream)
        if details.method.startswith(_OPEN_SERVICES) or not inspect.iscoroutinefunction(behaviour):
            return handler

        async def observed(request: object, context: Context) -> Any:
            adopt_request_id(context)
            span = traces.span(details.method[1:], server=True) if traces.traceparent() else nullcontext()
            with self._around(details.method.rpartition("/")[2]), span:
                return await behaviour(request, context)

        make = grpc.unary_unary_rpc_method_handler if handler.unary_unary else grpc.unary_stream_rpc_method_handler
        return make(observed, handler.request_deserializer, handler.response_serializer)


@dataclass
class Server:
    port: int
    _server: grpc.aio.Server
    _health: Any
    _services: tuple[str, ...]
    serving: bool = False

    async def set_serving(self, serving: bool) -> None:
        self.serving = serving
        response = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._health.set(service, response.SERVING if serving else response.NOT_SERVING)

    async def stop(self, grace: float) -> None:
        """Takes no more calls, and gives the running ones `grace` seconds."""
        await self._server.stop(grace)


@asynccontextmanager
async def serve(
    host: str,
    port: int,
    trust: Trust,
    services: Services,
    *,
    public: grpc.aio.ServerInterceptor | None = None,
    around: Around | None = None,
) -> AsyncIterator[Server]:
    """Runs a server whose health starts as NOT_SERVING.

    Services for clients check their callers themselves, and have a `public` interceptor in place of the token's.
    """
    if not public:
        trust.check_listen(host)
    guard = public or (_RequireToken(trust.token) if trust.token else None)
    interceptors = [guard] if guard else []
    if around or (traces.exporting() and not public):
        interceptors.append(_Observe(around))
    options = [*_SERVER_OPTIONS, (_MAX_RECEIVED, MAX_BODY_BYTES if public else _MAX_INTERNAL_BYTES)]
    server = grpc.aio.server(interceptors=interceptors, options=options)
    for add in services.values():
        add(server)
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    address = join_address(host, check_port(host, port))
    if trust.tls_cert and trust.tls_key:
        pair = (trust.tls_key.read_bytes(), trust.tls_cert.read_bytes())
        port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    else:
        port = server.add_insecure_port(address)
    running = Server(port, server, health_service, tuple(services))
    await running.set_serving(False)
    await server.start()
    try:
        yield running
    finally:
        await server.stop(grace=0.2)
        # The calls that it has cancelled learn of that a moment later, and print a traceback if the loop ends first.
        await asyncio.sleep(0.02)
