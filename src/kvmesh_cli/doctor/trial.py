"""Takes one conversation through a worker's own code: a turn, a save, an eviction, and the next turn from the store."""

import random
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kvmesh.cost import Rates
from kvmesh.tasks import Notifier, race
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker.archive import Archive
from kvmesh_worker.attach.examine import borrowed_slot
from kvmesh_worker.attach.shared_server import SharedServer
from kvmesh_worker.engine import Engine, EngineFacts, Request
from kvmesh_worker.generation import Generation
from kvmesh_worker.llama.replies import Json, decode
from kvmesh_worker.process import Source, open_engines
from kvmesh_worker.slot_cache import SlotCache
from kvmesh_worker.snapshots import Snapshots
from kvmesh_worker.standby import Standby
from kvmesh_worker.store.store import ChunkStore

_WORDS = ("river", "stone", "garden", "winter", "letter", "market", "bridge", "forest", "and", "under", "the", "of")
_MOST_WORDS = 400


@dataclass(frozen=True)
class Continuation:
    first: pb.Outcome
    second: pb.Outcome
    # Between the log-probabilities of the second turn's first token, restored and computed afresh.
    difference: float | None
    same_reply: bool


@dataclass(frozen=True)
class Findings:
    facts: EngineFacts
    rates: Rates
    quota: int
    # Whether a full slot's file is staged in memory.
    staged_in_memory: bool
    # None if the engine saves nothing.
    continuation: Continuation | None


def _request(facts: EngineFacts, messages: list[Json]) -> Request:
    body = {"messages": messages, "max_tokens": 8, "temperature": 0}
    body |= {} if facts.piped else {"logprobs": True, "top_logprobs": 5}
    return Request.decode(pb.ENDPOINT_CHAT, msgspec.json.encode(body))


def _question(words: int) -> Json:
    # New each time, so that an attached server has none of it.
    return {"role": "user", "content": " ".join(random.choices(_WORDS, k=words))}


class _Reply:
    def __init__(self) -> None:
        self.choice: Json = {}

    async def take(self, data: bytes) -> None:
        self.choice = decode(data)["choices"][0]

    def difference(self, other: _Reply) -> float | None:
        firsts = [((reply.choice.get("logprobs") or {}).get("content") or [{}])[0] for reply in (self, other)]
        one, two = ({top["id"]: top["logprob"] for top in first.get("top_logprobs", ())} for first in firsts)
        if not (one and two):
            return None
        return float(max(abs(one[token] - two.get(token, min(two.values()))) for token in list(one)[:3]))


async def _turn(cache: SlotCache, messages: list[Json]) -> tuple[pb.Outcome, _Reply]:
    reply = _Reply()
    await cache.refresh()
    request = _request(cache.engine.facts, messages)
    generation = Generation(cache, None, pb.GenerateRequest(), request, reply.take, lambda _: None, 60)
    return await generation.run(), reply


async def _continue(cache: SlotCache) -> Continuation:
    del cache.slots[1:]
    (slot,), facts = cache.slots, cache.engine.facts
    messages = [_question(min(_MOST_WORDS, facts.context // 8))]
    first, reply = await _turn(cache, messages)
    await cache.save(slot)
    await cache.archive.flush()
    await _turn(cache, [_question(4)])
    messages += [{"role": "assistant", "content": reply.choice["message"].get("content") or ""}, _question(4)]
    # The files of the hot tier would stand in for the store.
    prompt = await cache.engine.render(_request(facts, messages))
    for file, _ in cache.archive.staging.holding(facts.namespace, prompt.tokens):
        file.saved = None
    second, reply = await _turn(cache, messages)
    cold = _Reply()
    await cache.engine.generate(slot.id, _request(facts, messages), cold.take, reuse=False, earlier=None)
    await cache.archive.flush()
    return Continuation(first, second, reply.difference(cold), reply.choice["message"] == cold.choice["message"])


async def run_trial(source: Source, folder: Path, quota: int | None, staging_bytes: int) -> Findings:
    """`folder` is an empty one for the store."""
    async with AsyncExitStack() as stack:
        changed, (staging, start) = Notifier(), await open_engines(stack, source, folder, staging_bytes)
        archive, standby = Archive(ChunkStore(folder, changed, quota=quota), staging), Standby(changed)
        engines: list[Engine] = []

        async def get_engine() -> None:
            engines.append(await stack.enter_async_context(start(archive, standby)))

        async def want_it() -> None:
            while True:
                await standby.ask()

        await race(get_engine(), want_it())
        (engine,), facts = engines, engines[0].facts
        cache = SlotCache(engine, Snapshots(archive, facts) if facts.snapshots else archive, changed)
        # Whatever is reused then comes from the store, not from a cache of the server's own.
        engine.keep_apart()
        if isinstance(engine, SharedServer) and facts.layout:
            await stack.enter_async_context(borrowed_slot(engine.api, staging, engine.sight.slots))
        continuation = await _continue(cache) if facts.layout else None
        in_memory = staging.fits_in_memory(cache.meter.file_bytes(facts.context))
        return Findings(facts, cache.meter.rates, archive.store.quota, in_memory, continuation)
