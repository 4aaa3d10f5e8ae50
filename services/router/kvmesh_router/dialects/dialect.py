"""What the HTTP routes need of an API."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec

from kvmesh.errors import ApiError
from kvmesh_router.task import ClientRequest


class Enough(Exception):
    """Raised by `Reply.feed`: the reply is complete, and the engine can stop."""


class Reply(Protocol):
    """Words the answer to one request. Each method returns the bytes to send next, which may be none."""

    # Whether the client gets events. If not, only what `end` returns is sent.
    stream: bool

    def feed(self, data: bytes) -> bytes:
        """Takes whole events of the engine's stream, or its one object."""

    def heartbeat(self) -> bytes: ...

    def end(self) -> bytes: ...

    def failure(self, error: ApiError) -> bytes:
        """Ends a stream whose status has been sent."""


@dataclass(frozen=True)
class Dialect:
    # Takes the body and the tenant. Raises BadRequest.
    read: Callable[[bytes, bytes], tuple[ClientRequest, Reply]]
    error_body: Callable[[ApiError], bytes]


def event(kind: str, **fields: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))
