"""The protocol's commands, each keeping the account of the engine's KV. The caller holds the link's turn."""

import time
from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass, field
from pathlib import Path

from kvmesh.errors import BadGateway, BadRequest
from kvmesh.prefix import Tokens
from kvmesh.tasks import uninterrupted
from kvmesh_worker.engine import StateRefused
from kvmesh_worker.meter import Pace
from kvmesh_worker.pipe import protocol
from kvmesh_worker.pipe.conversation import Conversation
from kvmesh_worker.pipe.link import Link
from kvmesh_worker.pipe.protocol import Done, Error, Features, Line, Ok, Sampling, Statistics, Token

# Until one is measured.
FIRST_TOKEN_SECONDS = 0.01
_FIRST_PASS_SECONDS = 60


class WindowFull(BadRequest):
    pass


@dataclass
class Piece:
    """One REQUEST: what it asks for, and what the engine has answered so far."""

    tokens: Tokens
    most: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    stops: Set[int] = frozenset()
    emitted: list[int] = field(default_factory=list)
    prompt_seconds: float = 0
    started: float = field(default_factory=time.perf_counter)
    cancelled: bool = False
    over: bool = False

    @property
    def stopped(self) -> bool:
        """Then its last token is not in KV."""
        return bool(self.emitted) and self.emitted[-1] in self.stops


class Commands:
    def __init__(self, link: Link, features: Features, slots: int, vocabulary: int) -> None:
        self.link = link
        self.features = features
        self.held = [Conversation() for _ in range(slots)]
        # A model may pad its tokenizer's vocabulary.
        self._token_limit = features.vocabulary or 2 * vocabulary
        self._pace = Pace(1024, 16, 16 * FIRST_TOKEN_SECONDS)
        # Of generating, by the engine's own clock.
        self.reply_pace = Pace(256, 1, FIRST_TOKEN_SECONDS)
        # One pass through the weights, which takes minutes if they stream from disk. The probe's prefill measures it.
        self._pass_seconds: float = _FIRST_PASS_SECONDS if self.offers("save") else 0

    def offers(self, command: str) -> bool:
        return command in self.features.commands

    async def _ask(self, line: str, tokens: int = 0) -> Line:
        self.link.send(line, seconds=tokens * self._pace.seconds)
        return await self.link.receive()

    def _expect(self, answer: Line, *wanted: Ok) -> None:
        if answer not in wanted:
            raise self.link.fail(f"it answered {wanted[0].command} with {answer}")

    async def keep(self, slot: int, count: int) -> int:
        """Drops all after the first `count` tokens, or all if the engine cannot trim. Returns how many are left."""
        tokens = self.held[slot].tokens
        if count < len(tokens):
            count *= self.offers("trim")
            await uninterrupted(self._trim(slot, count) if count else self.reset(slot))
        return count

    async def _trim(self, slot: int, count: int) -> None:
        self._expect(await self._ask(protocol.command("TRIM", slot, count)), Ok("TRIM", count))
        self.held[slot] = Conversation(self.held[slot].tokens[:count])

    async def reset(self, slot: int) -> None:
        self._expect(await self._ask(protocol.command("RESET", slot)), Ok("RESET"))
        self.held[slot] = Conversation()

    async def request(self, slot: int, piece: Piece, take: Callable[[int], Awaitable[bool]] | None = None) -> None:
        """Gives `take` each token for as long as it returns true. However this ends, the engine is idle afterwards."""
        line = protocol.request(slot, piece.tokens.ids(), piece.most, piece.sampling, piece.stops)
        self.link.send(line, seconds=self._pass_seconds + len(piece.tokens) * self._pace.seconds, tokens=piece.most)
        try:
            while (token := await self._next(slot, piece)) is not None and (not take or await take(token)):
                pass
        finally:
            if not piece.over:
                await uninterrupted(self._abandon(slot, piece))

    async def _abandon(self, slot: int, piece: Piece) -> None:
        if self.offers("cancel") and not piece.stopped and len(piece.emitted) < max(1, piece.most):
            self.link.interject(protocol.command("CANCEL", slot))
            piece.cancelled = True
        while await self._next(slot, piece, abandoned=True) is not None:
            pass

    async def _next(self, slot: int, piece: Piece, *, abandoned: bool = False) -> int | None:
        line = await self.link.receive()
        piece.prompt_seconds = piece.prompt_seconds or time.perf_counter() - piece.started
        if isinstance(line, Token) and line.id < self._token_limit and not piece.stopped:
            piece.emitted.append(line.id)
            return line.id
        piece.over = True
        if isinstance(line, Done) and line.count == len(piece.emitted):
            self.reply_pace.add(line.count, line.seconds * bool(line.count))
            await self._account(slot, piece, line)
            return None
        if not isinstance(line, Error):
            raise self.link.fail(f"after {len(piece.emitted)} tokens it answered REQUEST with {line}")
        # Some engines have appended a part of the tokens by then.
        await uninterrupted(self.reset(slot))
        if abandoned:
            return None
        if line.reason == "context_window_full":
            raise WindowFull("the prompt exceeds the engine's own context (context_window_full), which is below --ctx")
        raise BadGateway(f"the engine refused the request: {line.reason}")

    async def _account(self, slot: int, piece: Piece, done: Done) -> None:
        conversation = self.held[slot]
        before = len(conversation.tokens)
        tokens = conversation.tokens + piece.tokens + Tokens.of(piece.emitted[: -1 if piece.stopped else None])
        early = not piece.stopped and len(piece.emitted) < piece.most
        if done.held is None and (early or piece.cancelled):
            # Its window is full, and the protocol leaves open whether the last token is in it.
            await uninterrupted(self.reset(slot))
            return
        held = len(tokens) if done.held is None else done.held
        # A cancelled request may end inside its prompt, but only before its first token.
        least = before if piece.cancelled and not piece.emitted else len(tokens) - bool(piece.emitted)
        if not least <= held <= len(tokens):
            raise self.link.fail(f"it says that it holds {held} tokens, where it should hold {len(tokens)}")
        conversation.tokens = tokens[:held]
        piece.prompt_seconds = done.prompt_seconds or piece.prompt_seconds
        if held > before:
            self._pass_seconds = min(self._pass_seconds, piece.prompt_seconds)
            self._pace.add(min(len(piece.tokens), held - before), piece.prompt_seconds)

    async def transfer(self, name: str, slot: int, tokens: Tokens, offsets: tuple[int, ...], file: Path) -> None:
        """SAVE or RESTORE."""
        if {"\n", "\r"} & set(str(file)):
            raise StateRefused("the slot folder's name has a line break")
        answer = await self._ask(protocol.transfer(name, slot, len(tokens), offsets, file), len(tokens))
        if name == "RESTORE":
            self.held[slot] = Conversation(tokens if isinstance(answer, Ok) else Tokens())
        if isinstance(answer, Error):
            raise StateRefused(f"{name} failed: {answer.reason}")
        self._expect(answer, Ok(name))

    async def statistics(self) -> bytes:
        if not isinstance(answer := await self._ask("STATS"), Statistics | Error):
            raise self.link.fail(f"it answered STATS with {answer}")
        return answer.json if isinstance(answer, Statistics) else b""
