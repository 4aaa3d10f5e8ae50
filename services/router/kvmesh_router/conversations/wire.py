"""What clients of /chat send, and the events that they get."""

import time
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvmesh.errors import ApiError, BadRequest
from kvmesh.logs import current_request_id
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router.decoding import decode

INVALID = 422
_LAST = b"data:[DONE]\n\n"


class Session(Struct):
    session_id: Annotated[str, Meta(min_length=1)]


class ChatRequest(Struct):
    message: Annotated[str, Meta(min_length=1)]
    session_id: str = ""
    system_prompt: str = "You are a helpful assistant."
    max_new_tokens: Annotated[int, Meta(ge=1, le=500)] = 256
    temperature: Annotated[float, Meta(ge=0.01, le=2)] = 0.7
    top_k: Annotated[int, Meta(ge=1, le=200)] = 40
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1
    model: str | None = None


def read[T](body: bytes, shape: type[T]) -> T:
    """A null is a field left out, and a number may come as a string, as a form's input gives it."""
    try:
        fields = {name: value for name, value in decode(body, dict[str, Any]).items() if value is not None}
        return msgspec.convert(fields, shape, strict=False)
    except (BadRequest, msgspec.ValidationError) as error:
        raise BadRequest(str(error).replace("`$.", "`"), status=INVALID) from None


class _Timings(Struct):
    predicted_n: int = 0
    predicted_ms: float = 0


class _Piece(Struct):
    """An event of a native completion. Its text is whole characters, and no part of a stop string."""

    content: str = ""
    tokens: list[int] = []
    timings: _Timings | None = None


def _event(kind: str, **fields: object) -> bytes:
    return b"data: " + msgspec.json.encode({"type": kind, **fields}) + b"\n\n"


class TurnReply:
    """Words a native completion's stream as the events of /chat."""

    stream = True

    def __init__(self, session_id: str) -> None:
        self.text = ""
        self.outcome = pb.Outcome()
        self._session_id = session_id
        self._timings = _Timings()
        self._token = 0
        self._began = self._elapsed_ms = 0.0

    def feed(self, data: bytes) -> bytes:
        now, events = time.perf_counter(), []
        self._began = self._began or now
        for line in filter(None, data.split(b"\n\n")):
            piece = msgspec.json.decode(line.removeprefix(b"data: "), type=_Piece)
            self._timings = piece.timings or self._timings
            self._token = piece.tokens[-1] if piece.tokens else self._token
            if piece.content:
                self.text += piece.content
                self._elapsed_ms = round((now - self._began) * 1000, 2)
                events.append(_event("token", id=self._token, text=piece.content, elapsed_ms=self._elapsed_ms))
        return b"".join(events)

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def end(self) -> bytes:
        tokens, total_ms = self._timings.predicted_n, max(round(self._timings.predicted_ms, 2), self._elapsed_ms)
        done = _event(
            "done",
            total_tokens=tokens,
            total_ms=total_ms,
            tps=round(tokens * 1000 / total_ms, 2) if total_ms else 0.0,
            session_id=self._session_id,
            full_response=self.text.strip(),
            prompt_tokens=self.outcome.prompt_tokens,
            reused_tokens=self.outcome.reused_tokens,
            source=self.outcome.source,
            request_id=current_request_id(),
        )
        return done + _LAST

    def failure(self, error: ApiError) -> bytes:
        return _event("error", message=error.message) + _LAST
