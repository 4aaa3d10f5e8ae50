"""The lines of the protocol. Only numbers, and names that the worker made up, are ever written into one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

_Count = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
_WHOLE, _REAL = r"\s+(\d{1,9})", r"\s+(\d{1,12}(?:\.\d*)?(?:[eE][-+]?\d{1,2})?)"
_TOKEN = re.compile(f"TOKEN{_WHOLE}{_REAL}", re.ASCII)
_DONE = re.compile(f"DONE{_WHOLE}{_REAL}(?:{_WHOLE}{_REAL})?", re.ASCII)
_OK = re.compile(f"(RESET|TRIM|SAVE|RESTORE)_OK(?:{_WHOLE})?", re.ASCII)
_FEATURES = "[engine] features "


class Nonsense(Exception):
    """The engine has broken the protocol, so nothing that it holds can be trusted."""


class Features(msgspec.Struct, frozen=True):
    """What an engine announces beyond the base protocol."""

    commands: frozenset[str] = frozenset()
    sampling: frozenset[str] = frozenset()
    context: _Count | None = None
    conversations: _Count | None = None
    vocabulary: _Count | None = None
    identity: str = ""
    planes: tuple[tuple[Literal["f32", "f16", "bf16"], _Count], ...] = ()


@dataclass(frozen=True, slots=True)
class Token:
    id: int


@dataclass(frozen=True)
class Done:
    count: int
    seconds: float
    held: int | None = None
    prompt_seconds: float | None = None


@dataclass(frozen=True)
class Ok:
    """Answers `command`; READY answers the start."""

    command: str
    held: int | None = None


@dataclass(frozen=True)
class Statistics:
    json: bytes


@dataclass(frozen=True)
class Error:
    reason: str


@dataclass(frozen=True)
class Remark:
    text: str


Line = Token | Done | Ok | Statistics | Error | Features | Remark


def parse(data: bytes) -> Line:
    """Raises Nonsense."""
    text = data.decode(errors="replace").removeprefix("\ufeff").strip()
    if found := _TOKEN.fullmatch(text):
        return Token(int(found[1]))
    if found := _DONE.fullmatch(text):
        count, seconds = int(found[1]), float(found[2]) / 1000
        return Done(count, seconds, int(found[3]), float(found[4]) / 1000) if found[3] else Done(count, seconds)
    if found := _OK.fullmatch(text):
        return Ok(found[1], int(found[2]) if found[2] else None)
    word, _, rest = text.partition(" ")
    try:
        if text.startswith(_FEATURES + "{"):
            return msgspec.json.decode(text.removeprefix(_FEATURES), type=Features)
        if word == "STATS":
            return Statistics(msgspec.json.encode(msgspec.json.decode(rest, type=dict[str, object])))
    except (msgspec.DecodeError, RecursionError) as error:
        raise Nonsense(f"it printed {text[:200]!r}: {error}") from None
    if text == "READY":
        return Ok(text)
    if word == "ERROR":
        return Error(rest.strip()[:1000])
    if not text or text.startswith("[engine]"):
        return Remark(text)
    raise Nonsense(f"it printed {text[:200]!r}, which is not in the protocol")


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1
    top_k: int = 1
    # Only those that the engine has announced.
    further: Mapping[str, float] | None = None


def _list(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def command(name: str, slot: int, *fields: object) -> str:
    return "|".join((name, f"slot{slot}", *map(str, fields)))


def request(slot: int, tokens: Iterable[int], most: int, sampling: Sampling, stops: Iterable[int]) -> str:
    further = [",".join(f"{name}={value}" for name, value in sampling.further.items())] if sampling.further else []
    temperature = f"{sampling.temperature:.6f}".rstrip("0").rstrip(".")
    return command("REQUEST", slot, _list(tokens), most, temperature, sampling.top_k, _list(sorted(stops)), *further)


def transfer(name: str, slot: int, tokens: int, offsets: Iterable[int], file: Path) -> str:
    return command(name, slot, tokens, _list(offsets), file)
