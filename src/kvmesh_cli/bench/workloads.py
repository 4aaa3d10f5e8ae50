"""A seeded mix of workloads, which each system runs from an empty cache."""

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import mean
from typing import NamedTuple

import numpy as np

from kvmesh_cli.bench.client import Messages, Prose, Reply
from kvmesh_cli.bench.peers import Endpoint
from kvmesh_cli.bench.report import Row, progress
from kvmesh_cli.bench.systems import System

_REPLY_TOKENS = 32
_WHOLE_MIX = "the whole mix"

Step = Callable[[], Awaitable[None]]


class Shape(NamedTuple):
    # Of a shared prefix. An agent's first message is a quarter of it, a later one an eighth.
    tokens: int
    slots: int
    # In which the agents take turns.
    rounds: int
    # Whether a system is left to finish saving after each reply.
    pauses: bool = False


def _speed(replies: Sequence[Reply]) -> float:
    seconds = sum(reply.arrivals[-1] - reply.arrivals[0] for reply in replies)
    return sum(reply.generated - 1 for reply in replies) / seconds if seconds else 0


_MEASURES: Mapping[tuple[str, str], Callable[[Sequence[Reply]], float]] = {
    ("mean first token", "s"): lambda replies: mean(reply.first_token_seconds for reply in replies),
    ("p90 first token", "s"): lambda replies: np.percentile([r.first_token_seconds for r in replies], 90).item(),
    ("mean wait beside computing", "s"): lambda replies: mean(reply.waited_seconds for reply in replies),
    ("a stream", "tokens/s"): _speed,
    ("computed", "tokens"): lambda replies: sum(reply.computed for reply in replies),
}


class Replies:
    """By workload and by system, each in the order of its first reply."""

    def __init__(self) -> None:
        self._replies = defaultdict[str, defaultdict[str, list[Reply]]](lambda: defaultdict(list))
        self._all = defaultdict[str, list[Reply]](list)

    def add(self, workload: str, system: str, reply: Reply) -> None:
        self._replies[workload][system].append(reply)
        self._all[system].append(reply)

    def rows(self) -> list[Row]:
        rows = []
        for (measure, unit), figure in _MEASURES.items():
            for workload, by_system in {**self._replies, _WHOLE_MIX: self._all}.items():
                answered = {name: [r for r in replies if r.arrivals] for name, replies in by_system.items()}
                figures = {name: figure(replies) for name, replies in answered.items() if replies}
                if values := {name: value for name, value in figures.items() if not math.isnan(value)}:
                    rows.append(Row(f"{workload}: {measure}", unit, values))
        failures = {name: float(sum(not reply.arrivals for reply in replies)) for name, replies in self._all.items()}
        return [*rows, Row(f"{_WHOLE_MIX}: failures", "requests", failures)]


class Mix:
    """Its workloads are series of steps, so that several systems can take them in turn."""

    def __init__(self, system: System | Endpoint, prose: Prose, shape: Shape, replies: Replies) -> None:
        self._system, self._prose, self._replies = system, prose, replies
        self._tokens, self._slots, self._rounds, self._pauses = shape
        shared = prose.message("system", shape.tokens)
        self._agents: list[Messages] = [[shared] for _ in range(2 * shape.slots)]

    async def _ask(self, workload: str, wave: Sequence[Messages]) -> None:
        for chat, reply in zip(wave, await self._system.ask(wave, _REPLY_TOKENS), strict=True):
            chat.append(reply.as_message())
            self._replies.add(workload, self._system.name, reply)
        if self._pauses and isinstance(self._system, System):
            await self._system.settle()

    def _turns(self, workload: str, chats: Sequence[Messages], together: int = 1) -> Iterator[Step]:
        progress(f"{self._system.name}: {workload}")
        for chat in chats:
            chat.append(self._prose.message("user", self._tokens // (4 if len(chat) == 1 else 8)))
        for first in range(0, len(chats), together):
            yield partial(self._ask, workload, chats[first : first + together])

    def agents(self) -> Iterator[Step]:
        for _ in range(self._rounds):
            yield from self._turns("agents in turn", self._agents)
        yield from self._turns("agents all at once", self._agents, together=self._slots)

    def new_prompts(self) -> Iterator[Step]:
        document = self._prose.message("system", self._tokens)
        yield from self._turns("sub-agents fan out", [[document] for _ in range(self._slots)], together=self._slots)
        yield from self._turns("one-off prompts", [[] for _ in range(self._slots)])

    def disturbed(self, system: System, row_bytes: int, fixed_bytes: int) -> Iterator[Step]:
        engines = system.setup.engines
        share = len(self._agents) // engines
        for engine in range(engines if engines > 1 else 0):
            yield partial(system.take_out, engine)
            yield from self._turns("a worker is out", self._agents[engine * share :][:share])
            yield partial(system.put_back, engine)
        yield system.stop
        # Memory for about one idle conversation an engine stands for a fleet with more of them than its memory holds.
        tokens = self._tokens * (2.25 + self._rounds / 8)
        yield partial(system.start, ram_cache=max(1 << 20, int(tokens * row_bytes + 1.5 * fixed_bytes)))
        yield from self._turns("after a restart", self._agents)
        yield from self._turns("past the RAM cache", self._agents)
