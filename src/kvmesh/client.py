"""Clients for a router's gRPC API.

Keyword arguments are the fields of the request in protos/kvmesh/v1/inference.proto; a dict stands for a message.
`timeout` is the call's deadline in seconds. A failed call raises `grpc.RpcError`, whose `code()` the proto explains.
"""

from collections.abc import AsyncGenerator, Generator
from pathlib import Path
from typing import Any, Self

import grpc

from kvmesh.v1 import admin_pb2 as admin
from kvmesh.v1 import inference_pb2 as api
from kvmesh.v1 import records_pb2 as records
from kvmesh.v1.admin_pb2_grpc import AdminStub
from kvmesh.v1.inference_pb2_grpc import InferenceStub

ADDRESS = "127.0.0.1:8082"


_OPTIONS = [("grpc.max_receive_message_length", -1)]


def _credentials(ca: Path | str | None) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(Path(ca).read_bytes() if ca else None)


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()


class Client:
    """Closing a stream's generator cancels its request."""

    def __init__(
        self, address: str = ADDRESS, *, api_key: str | None = None, tls: bool = False, ca: Path | str | None = None
    ) -> None:
        """`ca` is the PEM file of a private authority, and implies `tls`."""
        if tls or ca:
            self._channel = grpc.secure_channel(address, _credentials(ca), _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._inference, self._admin = InferenceStub(self._channel), AdminStub(self._channel)
        self._key = _metadata(api_key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def _stream[T](
        self, method: grpc.UnaryStreamMultiCallable[Any, T], request: object, timeout: float | None
    ) -> Generator[T]:
        call = method(request, timeout=timeout, metadata=self._key)
        try:
            yield from call
        finally:
            call.cancel()

    def chat(self, *, timeout: float | None = None, **fields: Any) -> api.ChatResponse:
        return self._inference.Chat(api.ChatRequest(**fields), timeout=timeout, metadata=self._key)

    def stream_chat(self, *, timeout: float | None = None, **fields: Any) -> Generator[api.ChatResponse]:
        return self._stream(self._inference.StreamChat, api.ChatRequest(**fields), timeout)

    def complete(self, *, timeout: float | None = None, **fields: Any) -> api.CompleteResponse:
        return self._inference.Complete(api.CompleteRequest(**fields), timeout=timeout, metadata=self._key)

    def stream_complete(self, *, timeout: float | None = None, **fields: Any) -> Generator[api.CompleteResponse]:
        return self._stream(self._inference.StreamComplete, api.CompleteRequest(**fields), timeout)

    def tokenize(self, *, timeout: float | None = None, **fields: Any) -> list[int]:
        return list(self._inference.Tokenize(api.TokenizeRequest(**fields), timeout=timeout, metadata=self._key).tokens)

    def warm(self, *, timeout: float | None = None, **fields: Any) -> api.Usage:
        return self._inference.Warm(api.WarmRequest(**fields), timeout=timeout, metadata=self._key).usage

    def workers(self, *, timeout: float | None = None) -> list[admin.WorkerInfo]:
        return list(self._admin.ListWorkers(admin.ListWorkerInfoRequest(), timeout=timeout, metadata=self._key).workers)

    def drain(self, worker: str, *, timeout: float | None = None) -> admin.WorkerInfo:
        return self._admin.DrainWorker(admin.DrainWorkerRequest(id=worker), timeout=timeout, metadata=self._key)

    def resume(self, worker: str, *, timeout: float | None = None) -> admin.WorkerInfo:
        return self._admin.ResumeWorker(admin.ResumeWorkerRequest(id=worker), timeout=timeout, metadata=self._key)

    def requests(self, limit: int = 0, *, timeout: float | None = None) -> list[records.RequestRecord]:
        request = admin.ListRequestsRequest(limit=limit)
        return list(self._admin.ListRequests(request, timeout=timeout, metadata=self._key).requests)

    def request(self, id: str, *, timeout: float | None = None) -> records.RequestRecord:
        return self._admin.GetRequest(admin.GetRequestRequest(id=id), timeout=timeout, metadata=self._key)

    def stats(self, *, timeout: float | None = None) -> records.Totals:
        return self._admin.GetStats(records.ReadTotalsRequest(), timeout=timeout, metadata=self._key)


class AsyncClient:
    """As Client, for asyncio. Cancelling a task cancels its request."""

    def __init__(
        self, address: str = ADDRESS, *, api_key: str | None = None, tls: bool = False, ca: Path | str | None = None
    ) -> None:
        if tls or ca:
            self._channel = grpc.aio.secure_channel(address, _credentials(ca), _OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        self._inference, self._admin = InferenceStub(self._channel), AdminStub(self._channel)
        self._key = _metadata(api_key)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def _stream[T](
        self, method: grpc.aio.UnaryStreamMultiCallable[Any, T], request: object, timeout: float | None
    ) -> AsyncGenerator[T]:
        call = method(request, timeout=timeout, metadata=self._key)
        try:
            async for piece in call:
                yield piece
        finally:
            call.cancel()

    async def chat(self, *, timeout: float | None = None, **fields: Any) -> api.ChatResponse:
        return await self._inference.Chat(api.ChatRequest(**fields), timeout=timeout, metadata=self._key)

    def stream_chat(self, *, timeout: float | None = None, **fields: Any) -> AsyncGenerator[api.ChatResponse]:
        return self._stream(self._inference.StreamChat, api.ChatRequest(**fields), timeout)

    async def complete(self, *, timeout: float | None = None, **fields: Any) -> api.CompleteResponse:
        return await self._inference.Complete(api.CompleteRequest(**fields), timeout=timeout, metadata=self._key)

    def stream_complete(self, *, timeout: float | None = None, **fields: Any) -> AsyncGenerator[api.CompleteResponse]:
        return self._stream(self._inference.StreamComplete, api.CompleteRequest(**fields), timeout)

    async def tokenize(self, *, timeout: float | None = None, **fields: Any) -> list[int]:
        request = api.TokenizeRequest(**fields)
        return list((await self._inference.Tokenize(request, timeout=timeout, metadata=self._key)).tokens)

    async def warm(self, *, timeout: float | None = None, **fields: Any) -> api.Usage:
        return (await self._inference.Warm(api.WarmRequest(**fields), timeout=timeout, metadata=self._key)).usage

    async def workers(self, *, timeout: float | None = None) -> list[admin.WorkerInfo]:
        request = admin.ListWorkerInfoRequest()
        return list((await self._admin.ListWorkers(request, timeout=timeout, metadata=self._key)).workers)

    async def drain(self, worker: str, *, timeout: float | None = None) -> admin.WorkerInfo:
        return await self._admin.DrainWorker(admin.DrainWorkerRequest(id=worker), timeout=timeout, metadata=self._key)

    async def resume(self, worker: str, *, timeout: float | None = None) -> admin.WorkerInfo:
        return await self._admin.ResumeWorker(admin.ResumeWorkerRequest(id=worker), timeout=timeout, metadata=self._key)

    async def requests(self, limit: int = 0, *, timeout: float | None = None) -> list[records.RequestRecord]:
        request = admin.ListRequestsRequest(limit=limit)
        return list((await self._admin.ListRequests(request, timeout=timeout, metadata=self._key)).requests)

    async def request(self, id: str, *, timeout: float | None = None) -> records.RequestRecord:
        return await self._admin.GetRequest(admin.GetRequestRequest(id=id), timeout=timeout, metadata=self._key)

    async def stats(self, *, timeout: float | None = None) -> records.Totals:
        return await self._admin.GetStats(records.ReadTotalsRequest(), timeout=timeout, metadata=self._key)
