"""The engine's chat or completion reply, streamed or whole, as typed pieces."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

import msgspec
from msgspec import Struct

from kvmesh.errors import BadGateway


class _Function(Struct):
    name: str = ""
    arguments: str = ""


class CallPiece(Struct):
    # Absent in a whole reply.
    index: int | None = None
    id: str = ""
    function: _Function = msgspec.field(default_factory=_Function)


class Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[CallPiece] = []


class Counts(Struct, frozen=True):
    cached: int = msgspec.field(name="cache_n", default=0)
    computed: int = msgspec.field(name="prompt_n", default=0)
    generated: int = msgspec.field(name="predicted_n", default=0)

    @property
    def prompt(self) -> int:
        return self.cached + self.computed


class _Choice(Struct):
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Choice]
    model: str = ""
    timings: Counts | None = None


class Reading:
    """Reads one reply, and keeps what it has said about itself so far."""

    def __init__(self) -> None:
        self.model = ""
        self.counts = Counts()
        self.finish_reason = ""

    def deltas(self, data: bytes) -> list[Delta]:
        deltas = []
        for text in data[6:].split(b"\n\ndata: ") if data.startswith(b"data: ") else [data]:
            try:
                chunk = msgspec.json.decode(text, type=_Chunk)
            except msgspec.DecodeError, UnicodeDecodeError:
                raise BadGateway("the engine's reply is not a completion") from None
            self.model, self.counts = chunk.model, chunk.timings or self.counts
            for choice in chunk.choices:
                self.finish_reason = choice.finish_reason or self.finish_reason
                deltas.append(choice.delta or choice.message or Delta(choice.text))
        return deltas


@dataclass
class Block:
    """A run of reasoning, a run of text, or one tool call's arguments."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ABC):
    """A reply for an API that opens, extends and closes one block after another."""

    def __init__(self, model: str | None, *, stream: bool) -> None:
        self.stream = stream
        self._model = model
        self._id = secrets.token_hex(12)
        self._reading = Reading()
        self._blocks: list[Block] = []
        self._calls: dict[int, Block] = {}
        self._unsent: list[bytes] = []

    @abstractmethod
    def _opened(self, block: Block) -> None: ...

    @abstractmethod
    def _extended(self, block: Block, piece: str) -> None: ...

    @abstractmethod
    def _closed(self, block: Block) -> None: ...

    def feed(self, data: bytes) -> bytes:
        for delta in self._reading.deltas(data):
            if delta.reasoning_content:
                self._end_text()
                self._add("reasoning", delta.reasoning_content)
            if delta.content:
                self._add_text(delta.content)
            for position, call in enumerate(delta.tool_calls):
                self._end_text()
                self._add_call(position if call.index is None else call.index, call)
        return self._flush()

    def _add_text(self, piece: str) -> None:
        self._add("text", piece)

    def _end_text(self) -> None:  # noqa: B027 (only a reply that holds text back has anything to do)
        """Something other than text comes next."""

    def _add(self, kind: Literal["reasoning", "text"], piece: str) -> None:
        if piece:
            continued = self._blocks and self._blocks[-1].kind == kind
            self._extend(self._blocks[-1] if continued else self._open(Block(kind, len(self._blocks))), piece)

    def _add_call(self, index: int, call: CallPiece) -> None:
        if index not in self._calls:
            call_id = call.id or secrets.token_hex(12)
            self._calls[index] = self._open(Block("call", len(self._blocks), call_id, call.function.name))
        if call.function.arguments:
            self._extend(self._calls[index], call.function.arguments)

    def _open(self, block: Block) -> Block:
        self._close_last()
        self._blocks.append(block)
        self._opened(block)
        return block

    def _extend(self, block: Block, piece: str) -> None:
        block.pieces.append(piece)
        self._extended(block, piece)

    def _close_last(self) -> None:
        if self._blocks:
            self._closed(self._blocks[-1])

    def _flush(self) -> bytes:
        events, self._unsent = self._unsent, []
        return b"".join(events)
