"""The line protocol's commands, as docs/engines.md defines them."""

import math
from dataclasses import dataclass, field
from threading import Event

from kvmesh_engine.sampling import Sampling

COMMANDS = ("prefill", "cancel", "trim", "save", "restore", "stats")
SAMPLING = ("greedy", "top_p", "min_p", "seed")

_LEAST_TEMPERATURE = 0.01


class Refusal(Exception):
    """Its text follows ERROR."""


@dataclass(frozen=True)
class Request:
    id: str
    tokens: list[int]
    max_new: int
    sampling: Sampling
    stop_ids: frozenset[int]
    cancelled: Event = field(default_factory=Event)


@dataclass(frozen=True)
class Cancel:
    id: str


@dataclass(frozen=True)
class Reset:
    id: str


@dataclass(frozen=True)
class Trim:
    id: str
    tokens: int


@dataclass(frozen=True)
class Transfer:
    saves: bool
    id: str
    tokens: int
    offsets: list[int]
    path: str


class Stats:
    pass


class Quit:
    pass


Command = Request | Cancel | Reset | Trim | Transfer | Stats | Quit


def parse(line: str) -> Command:
    try:
        match line.split("|"):
            case ["REQUEST", id, tokens, max_new, temperature, top_k, stop_ids, *rest]:
                sampling = _sampling(float(temperature), int(top_k), "|".join(rest))
                count = int(max_new)
                return Request(id, _numbers(tokens), 1 if count < 0 else count, sampling, frozenset(_numbers(stop_ids)))
            case ["CANCEL", *id]:
                return Cancel("|".join(id))
            case ["RESET", id, *_]:
                return Reset(id)
            case ["TRIM", id, tokens]:
                return Trim(id, _count(tokens))
            case ["SAVE" | "RESTORE" as verb, id, tokens, offsets, *path] if path:
                return Transfer(verb == "SAVE", id, _count(tokens), _numbers(offsets), "|".join(path))
            case ["STATS"]:
                return Stats()
            case ["QUIT"]:
                return Quit()
            case ["REQUEST" | "RESET" | "TRIM" | "SAVE" | "RESTORE", *_]:
                raise Refusal("bad_request_format")
    except ValueError:
        raise Refusal("bad_request_format") from None
    raise Refusal("unknown_cmd")


def _numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",") if word.strip()]


def _count(text: str) -> int:
    if (count := int(text)) < 0:
        raise ValueError(text)
    return count


def _sampling(temperature: float, top_k: int, settings: str) -> Sampling:
    if not math.isfinite(temperature):
        raise ValueError(temperature)
    pairs = (item.partition("=") for item in settings.split(",") if item.strip())
    given = {name.strip(): value for name, _, value in pairs}
    try:
        top_p, min_p = float(given.pop("top_p", 1)), float(given.pop("min_p", 0))
        seed = int(given.pop("seed")) if "seed" in given else None
    except ValueError:
        raise Refusal("bad_setting") from None
    if given or not (0 <= top_p <= 1 and 0 <= min_p <= 1):
        raise Refusal("bad_setting")
    return Sampling(temperature and max(temperature, _LEAST_TEMPERATURE), top_k and max(top_k, 1), top_p, min_p, seed)
