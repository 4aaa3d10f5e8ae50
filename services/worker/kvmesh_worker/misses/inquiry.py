"""Watches requests, and works out why one missed when a router asks. For a plain hit it only notes the prompt."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from kvmesh.errors import ApiError
from kvmesh.prefix import Name, Tokens, rewinds
from kvmesh.tasks import in_thread
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.records_pb2 import Miss
from kvmesh_worker.engine import Engine, EngineDown, Request
from kvmesh_worker.generation import Generation
from kvmesh_worker.misses.causes import Difference
from kvmesh_worker.misses.memory import Memory, Seen
from kvmesh_worker.misses.outline import Outline
from kvmesh_worker.misses.reasons import Facts, Finding, reasoning_miss
from kvmesh_worker.misses.recollection import merged, recollect
from kvmesh_worker.owners import engines_of
from kvmesh_worker.peers import Peers
from kvmesh_worker.slot_cache import SlotCache
from kvmesh_worker.store.store import ChunkStore
from kvmesh_worker.trail import Trail

_MOST_EXPLANATIONS = 1000
# A router asks well before either limit. What it has not asked for is dropped, since a case holds its whole request.
_MOST_OPEN, _OPEN_SECONDS = 256, 300
# Rendering a token costs far less than a twentieth of computing it.
_RENDERED_PER_COMPUTED = 20


@dataclass(eq=False)
class _Case:
    engine: Engine
    trail: Trail
    facts: Facts
    # Whether it reused the whole prompt of its previous turn, so that only the reply to that is in question.
    follows: bool
    earlier: list[Seen]
    ended: float = field(default_factory=time.monotonic)


def _facts(cache: SlotCache, trail: Trail, outcome: pb.Outcome) -> Facts:
    return Facts(
        length=outcome.prompt_tokens,
        reused=outcome.reused_tokens,
        offered=trail.offered,
        storable=not trail.prompt or bool(trail.job and trail.job.prompt and not trail.prompt.media),
        rewinds=rewinds(trail.namespace),
        header=cache.engine.facts.header_tokens if trail.request.chat else 0,
        # Within a JSON string the quotes would be escaped.
        replies=bytes(trail.request.fields.get("messages", b"")).count(b'"assistant"'),
        rates=cache.meter.rates,
    )


async def _check_awake(engine: Engine) -> None:
    """Raises EngineDown otherwise, since any other call would make llama-swap unload the model that is in use."""
    await engine.lost_slots(wake=False)


async def _render(engine: Engine, request: Request) -> Tokens:
    await _check_awake(engine)
    return (await engine.render(request)).tokens


async def _text(engine: Engine, tokens: Tokens) -> str:
    await _check_awake(engine)
    body = await in_thread(lambda: msgspec.json.encode({"tokens": [token for token in tokens.ids() if token >= 0]}))
    return str(msgspec.json.decode(await engine.query("/detokenize", body))["content"])


class Inquiry:
    def __init__(self, store: ChunkStore, peers: Peers) -> None:
        self._store = store
        self._peers = peers
        self._memory = Memory(engines_of(store.folder))
        self._memory.add_stored(store.tree, store.tree.leaves)
        self._running: dict[bytes, asyncio.Event] = {}
        self._open: dict[bytes, _Case] = {}
        self._closed: dict[bytes, tuple[Name, pb.Explanation]] = {}
        self._working = asyncio.Lock()

    def adopt(self, namespace: Name, tokens: Tokens) -> None:
        """Remembers a prompt that a peer has handed over."""
        if (match := self._store.match(namespace, tokens)).pieces:
            self._memory.add_stored(self._store.tree, [match.last.name])

    def forget(self, doomed: Callable[[Name], bool]) -> None:
        """Drops the prompts and excerpts of those namespaces."""
        self._memory.forget(doomed)
        self._closed = {key: pair for key, pair in self._closed.items() if not doomed(pair[0])}
        self._open = {key: case for key, case in self._open.items() if not doomed(case.trail.namespace)}
        for case in self._open.values():
            case.earlier = [seen for seen in case.earlier if not doomed(seen.namespace)]

    async def watch(self, cache: SlotCache, generation: Generation) -> pb.Outcome:
        """Runs the request."""
        trail = generation.trail
        ended = self._running[trail.message.key] = asyncio.Event()
        try:
            outcome = await generation.run()
            outcome.may_have_missed = self._note(cache, trail, outcome, outcome.prompt_tokens)
            return outcome
        except asyncio.CancelledError:
            # A client that gives up on a slow prompt is the one that most needs the reason.
            if job := trail.job:
                expected = trail.expected
                computed = job.done if job.done > expected.reused_tokens else 0
                self._note(cache, trail, expected, expected.prompt_tokens if job.replying_since else computed)
            raise
        finally:
            self._running.pop(trail.message.key, None)
            ended.set()

    def _note(self, cache: SlotCache, trail: Trail, outcome: pb.Outcome, done: int) -> bool:
        """Remembers the first `done` tokens of the prompt, and returns whether the request may have missed."""
        if not trail.job:
            return False
        message, namespace, prompt, facts = trail.message, trail.namespace, trail.prompt, _facts(cache, trail, outcome)
        if prompt:
            parent, tokens = self._memory.extended_by(namespace, prompt.tokens, facts.header), prompt.tokens[:done]
        else:
            parent = self._memory.with_turn(namespace, message.previous_turn)
            tokens = parent.tokens[: facts.reused] if parent else Tokens()
        follows = bool(parent and facts.reused >= parent.length - facts.slack and facts.replies <= parent.replies + 1)
        missed = facts.dropped_reasoning(parent.length, parent.reasoned) if parent and follows else facts.computed > 1
        if missed and message.key:
            earlier = self._memory.of((message.tenant, message.salt), namespace, trail.job.started)
            self._open_case(message.key, _Case(cache.engine, trail, facts, follows, earlier))
        seen = Seen(
            namespace,
            tokens,
            len(tokens) if prompt else done,
            owner=(message.tenant, message.salt),
            request=None if prompt else trail.request,
            turn=message.turn,
            replies=facts.replies,
            reasoned=outcome.generated_tokens if trail.reasoned else 0,
            later_turn=bool(parent and (parent.later_turn or facts.replies > parent.replies)),
            ended=time.monotonic(),
        )
        superseded = parent and seen.length >= parent.length and (follows or not parent.request)
        self._memory.add(seen, replacing=parent if superseded else None)
        return missed

    def _open_case(self, key: bytes, case: _Case) -> None:
        self._open[key] = case
        while len(self._open) > _MOST_OPEN or next(iter(self._open.values())).ended < case.ended - _OPEN_SECONDS:
            del self._open[next(iter(self._open))]

    async def explain(self, key: bytes) -> pb.Explanation | None:
        if running := self._running.get(key):
            await running.wait()
        if case := self._open.get(key):
            async with self._working:
                explanation = await self._work_out(case) if key in self._open else None
                # Unless it has been forgotten meanwhile.
                if self._open.pop(key, None) and explanation:
                    explanation.key = key
                    self._closed[key] = case.trail.namespace, explanation
                    if len(self._closed) > _MOST_EXPLANATIONS:
                        del self._closed[next(iter(self._closed))]
        return self._closed[key][1] if key in self._closed else None

    async def _work_out(self, case: _Case) -> pb.Explanation | None:
        engine, trail, facts = case.engine, case.trail, case.facts
        if case.follows:
            return _explanation(await in_thread(reasoning_miss, facts, trail.request.fields))
        try:
            prompt = trail.prompt.tokens if trail.prompt else await _render(engine, trail.request)
        except ApiError, EngineDown:
            return None
        assert trail.job
        request = pb.RecallRequest(
            prompt=pb.Prefix(namespace=trail.namespace, tokens=prompt.packed),
            tenant=trail.message.tenant,
            salt=trail.message.salt,
            reused_tokens=facts.reused,
            age_seconds=time.monotonic() - trail.job.started,
        )
        ours, theirs = await asyncio.gather(_recollect(engine, case.earlier, request), self._peers.recall(request))
        finding = await in_thread(lambda: Finding.of(facts, prompt, merged([ours, *theirs], prompt)))
        if finding.continues and facts.dropped_reasoning(len(finding.closest), finding.recollection.reasoned_tokens):
            return _explanation(await in_thread(reasoning_miss, facts, trail.request.fields))
        if not finding.needs_text:
            return _explanation(finding.miss(None))
        earlier = text = ""
        with suppress(ApiError, EngineDown):
            earlier, text = await _text(engine, finding.closest), await _text(engine, prompt)

        def conclude() -> pb.Explanation | None:
            outline = Outline.of_chat(trail.request.fields, text) if trail.request.chat else Outline()
            difference = Difference(earlier, text, outline)
            return _explanation(finding.miss(difference), difference)

        return await in_thread(conclude)

    async def recall(self, engine: Engine | None, request: pb.RecallRequest) -> pb.Recollection:
        before = time.monotonic() - request.age_seconds
        return await _recollect(
            engine, self._memory.of((request.tenant, request.salt), request.prompt.namespace, before), request
        )


def _explanation(miss: Miss | None, difference: Difference | None = None) -> pb.Explanation | None:
    if not (miss and miss.cause and difference):
        return miss and pb.Explanation(miss=miss)
    before, after = difference.excerpts
    where = difference.part.label(private=True) if difference.part else None
    return pb.Explanation(miss=miss, private=Miss(before=before, after=after, where=where))


async def _recollect(engine: Engine | None, earlier: Sequence[Seen], request: pb.RecallRequest) -> pb.Recollection:
    """First renders the likeliest of the prompts that ran unrendered, as far as the size of the miss justifies."""
    prompt = Tokens(request.prompt.tokens)
    computed = len(prompt) - request.reused_tokens
    # The addition lets a short edit at the end of a long conversation be compared with that conversation.
    allowance = _RENDERED_PER_COMPUTED * computed + 2 * len(prompt)
    unrendered = {seen: prompt.shared_with(seen.tokens) for seen in earlier if seen.request}
    for seen in sorted(unrendered, key=lambda seen: -unrendered[seen]):
        if engine and seen.request and seen.length <= allowance:
            allowance -= seen.length
            with suppress(ApiError, EngineDown):
                seen.complete(await _render(engine, seen.request))
    return await in_thread(recollect, earlier, request.prompt.namespace, prompt, request.reused_tokens)
