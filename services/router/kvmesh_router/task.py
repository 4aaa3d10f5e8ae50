"""The one form that every request takes, whichever API it came by."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router.transcript import Transcript


@dataclass(frozen=True)
class Scope:
    """Requests share state only within one scope."""

    tenant: bytes = b""
    salt: bytes = b""


@dataclass(frozen=True)
class Task:
    """What one worker is asked for: one choice for one prompt."""

    endpoint: pb.Endpoint.ValueType
    stream: bool
    model: str | None
    scope: Scope
    body: bytes
    # None if the request cannot continue another, or is one of several choices, each of whose replies must be kept.
    transcript: Transcript | None = None
    first_of_prompt: bool = True
    warm: bool = False

    @property
    def renderable(self) -> bool:
        return self.endpoint not in (pb.ENDPOINT_EMBEDDINGS, pb.ENDPOINT_NATIVE_EMBEDDINGS, pb.ENDPOINT_RERANK)

    def render_request(self) -> pb.RenderRequest:
        return pb.RenderRequest(endpoint=self.endpoint, body=self.body, tenant=self.scope.tenant, salt=self.scope.salt)


@dataclass(frozen=True)
class ClientRequest:
    stream: bool
    choices: int
    # Made one at a time, since each repeats the body.
    tasks: Iterator[Task]
    # The same request in a form that more chat templates take, for when the engine refuses this one.
    plainer: Callable[[], ClientRequest] | None = None

    @classmethod
    def of(cls, task: Task) -> ClientRequest:
        return cls(task.stream, 1, iter([task]))
