"""Request traces that give prompts as block hashes: Mooncake's lines, or kv-cache-tester's file a conversation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvmesh.errors import SetupError
from kvmesh.prefix import Tokens

Ids = NDArray[np.int32]
_Length = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]

_MOONCAKE_BLOCK = 512
# Each conversation's file has its own clock, so their beginnings are spread over this long.
_SPREAD_SECONDS = 3600


class _Line(msgspec.Struct):
    timestamp: float
    input_length: _Length
    output_length: _Count
    hash_ids: list[int]


class _Turn(msgspec.Struct, rename={"prompt": "in"}):
    t: float
    prompt: _Length
    out: _Count
    hash_ids: list[int]


class _Conversation(msgspec.Struct):
    block_size: _Length
    requests: list[_Turn]


@dataclass(frozen=True, eq=False)
class Request:
    at: float
    prompt_tokens: int
    reply_tokens: int
    # A token id for each block of the prompt, and last one for the reply.
    ids: Ids
    block_tokens: int
    # What an unbounded cache would reuse.
    reusable: int
    # The conversation's previous turn.
    follows: Request | None

    def sequence(self) -> Tokens:
        """The prompt and the reply, but for its last token, which an engine never evaluates."""
        prompt = self.ids[:-1].repeat(self.block_tokens)[: self.prompt_tokens]
        return Tokens(prompt.tobytes() + self.ids[-1:].repeat(self.reply_tokens - 1).tobytes())


class _Numbering:
    """Turns hashes into token ids that are equal exactly where prompts are. No reply is ever repeated."""

    def __init__(self) -> None:
        self._count = 0
        self._ids: dict[tuple[int, int], int] = {}
        # By the last whole block of a prompt, if that block was new.
        self._ends: dict[int, Request] = {}

    def _fresh(self) -> int:
        self._count += 1
        return self._count

    def forget(self) -> None:
        self._ids.clear()

    def request(self, at: float, prompt: int, reply: int, hashes: list[int], block: int) -> Request:
        if not prompt // block <= len(hashes) <= -(-prompt // block):
            raise ValueError(f"{len(hashes)} hashes do not fit a prompt of {prompt} tokens in blocks of {block}")
        ids, last, known = [], 0, self._count
        for each in hashes:
            ids.append(last := self._ids.get((last, each)) or self._ids.setdefault((last, each), self._fresh()))
        seen = sum(id <= known for id in ids)
        follows = next((self._ends[id] for id in reversed(ids[:seen]) if id in self._ends), None)
        ids += [self._fresh() for _ in range(1 + (len(ids) * block < prompt))]
        reusable = min(seen * block, prompt - 1)
        request = Request(at, prompt, max(1, reply), np.array(ids, "<i4"), block, reusable, follows)
        if seen < prompt // block:
            self._ends[ids[prompt // block - 1]] = request
        return request


def _decode[T](data: bytes, kind: type[T], where: str) -> T:
    try:
        return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"{where} is not in a trace format that kvmesh knows: {error}") from None


def _mooncake(path: Path) -> Iterator[Request]:
    numbered = enumerate(path.read_bytes().splitlines(), 1)
    lines = [(_decode(line, _Line, f"{path}, line {number},"), number) for number, line in numbered if line.strip()]
    numbering = _Numbering()
    for line, number in sorted(lines, key=lambda pair: pair[0].timestamp):
        try:
            yield numbering.request(
                line.timestamp / 1000, line.input_length, line.output_length, line.hash_ids, _MOONCAKE_BLOCK
            )
        except ValueError as error:
            raise SetupError(f"{path}, line {number}: {error}") from None


def _conversations(paths: list[Path]) -> Iterator[Request]:
    numbering = _Numbering()
    for index, path in enumerate(paths):
        conversation, begins = (
            _decode(path.read_bytes(), _Conversation, str(path)),
            _SPREAD_SECONDS * index / len(paths),
        )
        numbering.forget()
        previous = None
        for turn in sorted(conversation.requests, key=lambda turn: turn.t):
            try:
                alone = numbering.request(
                    begins + turn.t, turn.prompt, turn.out, turn.hash_ids, conversation.block_size
                )
            except ValueError as error:
                raise SetupError(f"{path}: {error}") from None
            yield (previous := replace(alone, follows=previous))


def read_trace(path: Path) -> list[Request]:
    """In order of time."""
    if path.is_dir():
        requests = _conversations(sorted(path.glob("[!.]*.json")))
    else:
        requests = _conversations([path]) if path.suffix.lower() == ".json" else _mooncake(path)
    if not (trace := sorted(requests, key=lambda request: request.at)):
        raise SetupError(f"{path} has no requests: give a .jsonl file, or a folder of conversations as .json files")
    return trace


def ceiling(trace: list[Request]) -> float:
    return sum(request.reusable for request in trace) / sum(request.prompt_tokens for request in trace)


def distinct_tokens(trace: list[Request]) -> int:
    return sum(request.prompt_tokens - request.reusable + request.reply_tokens - 1 for request in trace)
