"""A seeded mix of workloads, which each system runs from an empty cache."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import mean

from kvmesh_cli.bench.client import Messages, Prose, Reply
from kvmesh_cli.bench.report import Row, progress
from kvmesh_cli.bench.systems import System

_REPLY_TOKENS = 32
_WHOLE_MIX = "the whole mix"


async def run_mix(system: System, prose: Prose, tokens: int, token_bytes: int) -> dict[str, list[Reply]]:
    """`tokens` is the length of a shared prefix; an agent's first message is a quarter of it, a later one an eighth."""
    results: defaultdict[str, list[Reply]] = defaultdict(list)
    engines = system.setup.engines
    slots = engines * system.setup.launch.slots
    shared = prose.message("system", tokens)
    agents: list[Messages] = [[shared] for _ in range(2 * slots)]

    async def turns(workload: str, chats: Sequence[Messages], together: int = 1) -> None:
        progress(f"{system.name}: {workload}")
        for chat in chats:
            chat.append(prose.message("user", tokens // (4 if len(chat) == 1 else 8)))
        for first in range(0, len(chats), together):
            wave = chats[first : first + together]
            for chat, reply in zip(wave, await system.ask(wave, _REPLY_TOKENS), strict=True):
                chat.append(reply.as_message())
                results[workload].append(reply)
                results[_WHOLE_MIX].append(reply)

    for _ in range(2):
        await turns("agents in turn", agents)
    await turns("agents all at once", agents, together=slots)
    document = prose.message("system", tokens)
    await turns("sub-agents fan out", [[document] for _ in range(slots)], together=slots)
    await turns("one-off prompts", [[] for _ in range(slots)])
    for engine in range(engines if engines > 1 else 0):
        await system.take_out(engine)
        # Half of the agents, wherever they were.
        await turns("a worker is out", agents[engine * slots // engines * 2 :][: 2 * slots // engines])
        await system.put_back(engine)
    await system.stop()
    # Memory for about one idle conversation an engine stands for a fleet with more of them than its memory holds.
    await system.start(ram_cache=max(1 << 20, int(2.5 * tokens * token_bytes)))
    await turns("after a restart", agents)
    await turns("past the RAM cache", agents)
    results[_WHOLE_MIX] = results.pop(_WHOLE_MIX)
    return results


def compare(results: dict[str, dict[str, list[Reply]]]) -> list[Row]:
    """`results` are by system, kvmesh first."""
    rows = []
    for workload in next(iter(results.values())):
        replies = {name: by_workload[workload] for name, by_workload in results.items()}
        seconds = {name: mean(reply.first_token_seconds for reply in each) for name, each in replies.items()}
        computed = {name: float(sum(reply.computed for reply in each)) for name, each in replies.items()}
        rows += [Row(f"{workload}: mean first token", "s", seconds), Row(f"{workload}: computed", "tokens", computed)]
    return rows
