"""A running subprocess engine as an Engine. A slot is one of its conversation ids."""

import asyncio
from contextlib import suppress
from pathlib import Path

import msgspec

from kvmesh.errors import BadRequest
from kvmesh.prefix import Name, Tokens
from kvmesh.tasks import Notifier, in_thread, race, uninterrupted
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker.engine import Emit, EngineDown, EngineFacts, Prompt, Request, Usage, check_fits
from kvmesh_worker.pipe import pauses, settings, state
from kvmesh_worker.pipe.answer import Answer
from kvmesh_worker.pipe.commands import Commands, Piece
from kvmesh_worker.pipe.conversation import continued
from kvmesh_worker.pipe.prompts import Prompts
from kvmesh_worker.pipe.reply_text import ReplyText
from kvmesh_worker.pipe.shapes import Reply

# A client that answers at once should not find the engine busy with its statistics.
_QUIET_SECONDS = 0.05


async def prefill(commands: Commands, slot: int, tokens: Tokens, *, reuse: bool) -> Usage:
    reused = await commands.keep(slot, commands.held[slot].tokens.shared_with(tokens) * reuse)
    piece = Piece(tokens[reused:])
    if piece.tokens:
        await commands.request(slot, piece)
    return Usage(reused, len(piece.tokens), piece.prompt_seconds)


class PipeEngine:
    places_requests = swaps_slots = False

    def __init__(self, facts: EngineFacts, commands: Commands, prompts: Prompts) -> None:
        self.facts = facts
        self.statistics = b""
        self._commands = commands
        self._prompts = prompts
        self._turn = commands.link.turn
        self._worked = Notifier()

    def namespace_of(self, request: Request) -> Name:
        return self.facts.namespace

    def _settings(self, request: Request) -> settings.Settings:
        return settings.read(request, self._commands.features, self._prompts.size)

    async def render(self, request: Request) -> Prompt:
        # A request that will be refused should not first have its prompt computed.
        self._settings(request)
        if not (tokens := await self._prompts.render(request)):
            raise BadRequest("the prompt is empty", param="prompt")
        return Prompt(tokens)

    async def preamble(self, request: Request) -> Tokens:
        """Only state that is stored in checkpoints needs one."""
        return Tokens()

    def forget_prompts(self) -> None:
        """Rendering keeps nothing."""

    def check_fits(self, prompt_tokens: int) -> None:
        check_fits(prompt_tokens, self.facts.context)

    async def query(self, path: str, body: bytes) -> bytes:
        if path != "/props":
            return await self._prompts.answer(path, Request.decode(pb.ENDPOINT_CHAT, body).fields)
        facts, named = self.facts, self._prompts.vocabulary.named
        defaults = {"temperature": settings.TEMPERATURE, "top_k": settings.TOP_K}
        props = {
            "default_generation_settings": {"params": defaults, "n_ctx": facts.context},
            "total_slots": facts.slots,
            "model_alias": facts.model,
            "model_path": facts.model,
            "modalities": {"vision": False, "audio": False},
            "chat_template": self._prompts.template.source,
            **{name: named.get(name, "") for name in ("bos_token", "eos_token")},
        }
        return msgspec.json.encode(props)

    async def prefill(self, slot: int, tokens: Tokens, *, reuse: bool) -> Usage:
        async with self._turn:
            self._worked.notify()
            return await prefill(self._commands, slot, tokens, reuse=reuse)

    async def generate(self, slot: int, request: Request, emit: Emit, *, reuse: bool, earlier: Usage | None) -> Usage:
        commands, vocabulary, asked = self._commands, self._prompts.vocabulary, self._settings(request)
        prompt = (request.prompt or await self.render(request)).tokens
        self.check_fits(len(prompt))
        stops = asked.stops + self._prompts.template.stops * request.chat
        most = self.facts.context if asked.most is None else max(asked.most, 0 if commands.offers("prefill") else 1)
        pausing: frozenset[int] = frozenset()
        if not commands.offers("cancel"):
            pausing = await in_thread(pauses.needed, vocabulary, stops, most, commands.reply_pace.seconds)
        reply = Reply(request, self.facts.model, streams_usage=asked.streams_usage)
        endings = frozenset() if asked.ignores_endings else vocabulary.endings
        answer = Answer(
            vocabulary, ReplyText(stops), reply, emit, asked.sampling, endings, pausing | vocabulary.endings, earlier
        )
        async with self._turn:
            self._worked.notify()
            tokens = await self._as_held(slot, prompt) if reuse else prompt
            # The engine needs a token to compute before it can sample.
            reused = await commands.keep(slot, commands.held[slot].tokens.shared_with(tokens[:-1]) * reuse)
            commands.held[slot].prompt, commands.held[slot].reply_start = prompt, len(tokens)
            return await answer.run(commands, slot, tokens[reused:], min(most, self.facts.context - len(tokens)))

    async def _as_held(self, slot: int, prompt: Tokens) -> Tokens:
        held = self._commands.held[slot]
        if not (self.facts.matches_text and held.tokens):
            return prompt
        tokens = await in_thread(continued, held, prompt, self._prompts.vocabulary)
        return tokens if len(tokens) < self.facts.context else prompt

    def length(self, slot: int) -> int | None:
        return len(self._commands.held[slot].tokens)

    async def save(self, slot: int, file: Path) -> float:
        assert self.facts.layout, "only an engine with a layout is asked to save"
        async with self._turn:
            return await state.save(self._commands, slot, self.facts.layout, file)

    async def restore(self, slot: int, file: Path) -> float:
        async with self._turn:
            return await state.restore(self._commands, slot, file)

    async def erase(self, slot: int) -> None:
        async with self._turn:
            await uninterrupted(self._commands.reset(slot))

    async def holds_more(self, wanted: Tokens, restorable: int) -> bool:
        return False

    async def lost_slots(self, *, wake: bool) -> set[int]:
        """It is never given more ids than it holds."""
        return set()

    def keep_apart(self) -> None:
        """An id never reuses another's state."""

    async def failed(self) -> str:
        await race(self._commands.link.failed(), self._keep_statistics())
        return await self._commands.link.failed()

    async def _keep_statistics(self) -> None:
        seen = None
        with suppress(EngineDown):
            while self._commands.offers("stats"):
                async with self._turn:
                    pass
                await asyncio.sleep(_QUIET_SECONDS)
                if not self._turn.locked():
                    async with self._turn:
                        seen, self.statistics = self._worked.changes, await self._commands.statistics()
                    await self._worked.wait(since=seen)
