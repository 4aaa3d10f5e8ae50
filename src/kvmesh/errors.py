"""Every error that crosses a process boundary or reaches a user.

KvmeshError
├── SetupError        a command cannot start; printed as one message
└── ApiError          ends a request with an HTTP status and a JSON body, or with a gRPC status
    ├── BadRequest    400
    ├── Unauthorized  401
    ├── Forbidden     403
    ├── NotFound      404
    ├── BadGateway    502
    ├── Unavailable   503, with Retry-After
    └── EngineRefusal the engine's own status and body
"""

from dataclasses import dataclass

import msgspec

_GRPC_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    501: "UNIMPLEMENTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
}


@dataclass(frozen=True)
class Overflow:
    """A prompt of `tokens` tokens left no room in a context of `context`."""

    tokens: int
    context: int


class KvmeshError(Exception):
    pass


class SetupError(KvmeshError):
    """The message names the cause and, where there is one, the remedy."""


class ApiError(KvmeshError):
    status = 500
    kind = "server_error"

    def __init__(self, message: str, *, param: str | None = None, status: int | None = None) -> None:
        super().__init__(message)
        # For the client alone: the engine's may quote a prompt, so unlike `str(error)` it stays out of logs.
        self.message = message
        self.param = param
        self.status = status or self.status
        self.overflow: Overflow | None = None

    @property
    def grpc_status(self) -> str:
        """The name of a `grpc.StatusCode`."""
        if self.overflow:
            return "OUT_OF_RANGE"
        return _GRPC_STATUSES.get(self.status, "INVALID_ARGUMENT" if self.status < 500 else "INTERNAL")

    def body(self) -> bytes:
        error = {"message": str(self), "type": self.kind, "param": self.param, "code": self.status}
        return msgspec.json.encode({"error": error})


class BadRequest(ApiError):
    status = 400
    kind = "invalid_request_error"


class Unauthorized(ApiError):
    status = 401
    kind = "authentication_error"


class Forbidden(ApiError):
    status = 403
    kind = "permission_error"


class NotFound(ApiError):
    status = 404
    kind = "not_found_error"


class BadGateway(ApiError):
    status = 502


class Unavailable(ApiError):
    status = 503
    kind = "unavailable_error"


class EngineRefusal(ApiError):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"the engine answered with status {status}", status=status)
        self._body = body
        match msgspec.json.decode(body):
            case {"error": {"message": str(message), "n_prompt_tokens": int(tokens), "n_ctx": int(context)}}:
                self.message, self.overflow = message, Overflow(tokens, context)
            case {"error": {"message": str(message)}}:
                self.message = message

    def body(self) -> bytes:
        return self._body
