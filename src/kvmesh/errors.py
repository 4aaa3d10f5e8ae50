"""Every error that crosses a process boundary or reaches a user.

KvmeshError
├── SetupError        a command cannot start; printed as one message
└── ApiError          ends a request with an HTTP status and a JSON body
    ├── BadRequest    400
    ├── NotFound      404
    ├── BadGateway    502
    ├── Unavailable   503, with Retry-After
    └── EngineRefusal the engine's own status and body
"""

import msgspec


class KvmeshError(Exception):
    pass


class SetupError(KvmeshError):
    """The message names the cause and, where there is one, the remedy."""


class ApiError(KvmeshError):
    status = 500
    kind = "server_error"

    def __init__(self, message: str, *, param: str | None = None, status: int | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status or self.status

    def body(self) -> bytes:
        error = {"message": str(self), "type": self.kind, "param": self.param, "code": self.status}
        return msgspec.json.encode({"error": error})


class BadRequest(ApiError):
    status = 400
    kind = "invalid_request_error"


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

    def body(self) -> bytes:
        return self._body
