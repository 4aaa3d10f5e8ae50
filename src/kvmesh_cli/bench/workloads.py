"""A seeded mix of workloads, which each system runs from an empty cache."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import mean

import numpy as np

from kvmesh_cli.bench.client import Messages, Prose, Reply
from kvmesh_cli.bench.peers import Endpoint
from kvmesh_cli.bench.report import Row, progress
from kvmesh_cli.bench.systems import System

_REPLY_TOKENS = 32
_WHOLE_MIX = "the whole mix"


class Mix:
    """`tokens` is the length of a shared prefix; an agent's first message is a quarter of it, a later one an eighth."""

    def __init__(self, system: System | Endpoint, prose: Prose, tokens: int, slots: int) -> None:
        self.replies: defaultdict[str, list[Reply]] = defaultdict(list)
        self._system, self._prose, self._tokens, self._slots = system, prose, tokens, slots
        shared = prose.message("system", tokens)
        self._agents: list[Messages] = [[shared] for _ in range(2 * slots)]

    async def _turns(self, workload: str, chats: Sequence[Messages], together: int = 1) -> None:
        progress(f"{self._system.name}: {workload}")
        for chat in chats:
            chat.append(self._prose.message("user", self._tokens // (4 if len(chat) == 1 else 8)))
        for first in range(0, len(chats), together):
            wave = chats[first : first + together]
            for chat, reply in zip(wave, await self._system.ask(wave, _REPLY_TOKENS), strict=True):
                chat.append(reply.as_message())
                self.replies[workload].append(reply)

    async def undisturbed(self) -> None:
        for _ in range(2):
            await self._turns("agents in turn", self._agents)
        await self._turns("agents all at once", self._agents, together=self._slots)
        document = self._prose.message("system", self._tokens)
        await self._turns("sub-agents fan out", [[document] for _ in range(self._slots)], together=self._slots)
        await self._turns("one-off prompts", [[] for _ in range(self._slots)])

    async def disturbed(self, system: System, token_bytes: int) -> None:
        engines = system.setup.engines
        share = len(self._agents) // engines
        for engine in range(engines if engines > 1 else 0):
            await system.take_out(engine)
            await self._turns("a worker is out", self._agents[engine * share :][:share])
            await system.put_back(engine)
        await system.stop()
        # Memory for about one idle conversation an engine stands for a fleet with more of them than its memory holds.
        await system.start(ram_cache=max(1 << 20, int(2.5 * self._tokens * token_bytes)))
        await self._turns("after a restart", self._agents)
        await self._turns("past the RAM cache", self._agents)


def _speed(replies: Sequence[Reply]) -> float:
    seconds = sum(reply.arrivals[-1] - reply.arrivals[0] for reply in replies)
    return sum(reply.generated - 1 for reply in replies) / seconds if seconds else 0


_MEASURES: Mapping[tuple[str, str], Callable[[Sequence[Reply]], float]] = {
    ("mean first token", "s"): lambda replies: mean(reply.first_token_seconds for reply in replies),
    ("p90 first token", "s"): lambda replies: np.percentile([r.first_token_seconds for r in replies], 90).item(),
    ("a stream", "tokens/s"): _speed,
    ("computed", "tokens"): lambda replies: sum(reply.computed for reply in replies),
}


def compare(mixes: Mapping[str, Mix]) -> list[Row]:
    """`mixes` are by system, kvmesh first."""
    everything = {name: [r for replies in mix.replies.values() for r in replies] for name, mix in mixes.items()}
    workloads = {
        workload: {name: mix.replies[workload] for name, mix in mixes.items()}
        for workload in next(iter(mixes.values())).replies
    }
    rows = []
    for (measure, unit), figure in _MEASURES.items():
        for workload, by_system in {**workloads, _WHOLE_MIX: everything}.items():
            answered = {name: [reply for reply in replies if reply.arrivals] for name, replies in by_system.items()}
            if values := {name: figure(replies) for name, replies in answered.items() if replies}:
                rows.append(Row(f"{workload}: {measure}", unit, values))
    failures = {name: float(sum(not reply.arrivals for reply in replies)) for name, replies in everything.items()}
    return [*rows, Row(f"{_WHOLE_MIX}: failures", "requests", failures)]
