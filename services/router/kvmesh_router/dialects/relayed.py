"""The APIs that the engine speaks itself. Their replies are relayed without being parsed."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from kvmesh.errors import ApiError
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router import engine_request
from kvmesh_router.dialects.dialect import Dialect, Reply
from kvmesh_router.task import ClientRequest


@dataclass
class _Relay:
    stream: bool
    error_body: Callable[[ApiError], bytes]
    last: bytes

    def feed(self, data: bytes) -> bytes:
        if not self.stream:
            self.last = data
        return data

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def end(self) -> bytes:
        return self.last

    def failure(self, error: ApiError) -> bytes:
        return b"data: " + self.error_body(error) + b"\n\n"


def _openai_error(error: ApiError) -> bytes:
    if not (overflow := error.overflow):
        return error.body()
    # OpenAI's words and code, beside the type and the counts that llama-server's own clients look for.
    fields = {
        "message": f"This model's maximum context length is {overflow.context} tokens. However, your messages "
        f"resulted in {overflow.tokens} tokens. Please reduce the length of the messages.",
        "type": "exceed_context_size_error",
        "param": "messages",
        "code": "context_length_exceeded",
        "n_prompt_tokens": overflow.tokens,
        "n_ctx": overflow.context,
    }
    return msgspec.json.encode({"error": fields})


def _dialect(endpoint: pb.Endpoint.ValueType, error_body: Callable[[ApiError], bytes], last: bytes) -> Dialect:
    def read(body: bytes, tenant: bytes) -> tuple[ClientRequest, Reply]:
        request = engine_request.parse(body, endpoint, tenant)
        return request, _Relay(request.stream, error_body, last)

    return Dialect(read, error_body)


def openai(endpoint: pb.Endpoint.ValueType) -> Dialect:
    return _dialect(endpoint, _openai_error, b"data: [DONE]\n\n")


def native(endpoint: pb.Endpoint.ValueType) -> Dialect:
    return _dialect(endpoint, lambda error: error.body(), b"")
