"""One reply on its way from the engine to the client, in as many REQUESTs as that takes."""

import time
from collections.abc import Set
from dataclasses import dataclass, field, replace

from kvmesh.prefix import Tokens
from kvmesh_worker.engine import Emit, Usage
from kvmesh_worker.pipe.commands import Commands, Piece, WindowFull
from kvmesh_worker.pipe.protocol import Sampling
from kvmesh_worker.pipe.reply_text import ReplyText
from kvmesh_worker.pipe.shapes import Ending, Reply
from kvmesh_worker.pipe.vocabulary import Vocabulary


@dataclass
class Answer:
    vocabulary: Vocabulary
    text: ReplyText
    reply: Reply
    emit: Emit
    sampling: Sampling
    # The tokens that end the reply, and those at which the engine only pauses.
    endings: Set[int]
    pauses: Set[int]
    # The request's steps before this one.
    earlier: Usage | None
    _usage: Usage = field(init=False)
    _first: Piece = field(init=False)
    _ended: bool = field(init=False, default=False)

    async def run(self, commands: Commands, slot: int, tokens: Tokens, most: int) -> Usage:
        """Appends `tokens` to the slot, and emits a reply of `most` tokens at most."""
        self._usage = Usage(len(commands.held[slot].tokens), len(tokens), 0)
        self._first = piece = Piece(tokens, most, self.sampling, self.endings | self.pauses)
        await commands.request(slot, piece, self._take)
        try:
            while piece.stopped and not self._ended and (left := most - self._usage.generated) > 0:
                piece = Piece(Tokens.of(piece.emitted[-1:]), left, self._sampling_after_pause(), piece.stops)
                await commands.request(slot, piece, self._take)
        except WindowFull:
            pass  # while generating, that is an ordinary end
        kind = "word" if self.text.stopped_by else "eos" if self._ended else "limit"
        ending = Ending(kind, self.text.stopped_by, len(commands.held[slot].tokens))
        usage = self._so_far(self._usage.generated)
        await self.emit(self.reply.end(self.text.rest(), ending, usage.after(self.earlier)))
        return usage

    def _sampling_after_pause(self) -> Sampling:
        """The same seed would draw the same numbers in every piece."""
        further = dict(self.sampling.further or {})
        if "seed" in further:
            further["seed"] = (further["seed"] + self._usage.generated) % (1 << 32)
        return replace(self.sampling, further=further)

    def _so_far(self, generated: int) -> Usage:
        prompt_seconds, seconds = self._first.prompt_seconds, time.perf_counter() - self._first.started
        return Usage(
            self._usage.reused, self._usage.computed, prompt_seconds, generated, max(0, seconds - prompt_seconds)
        )

    async def _take(self, token: int) -> bool:
        self._usage = self._so_far(self._usage.generated + 1)
        text = "" if token in self.endings else self.text.add(self.vocabulary.shown(token))
        self._ended = token in self.endings or bool(self.text.stopped_by)
        if events := self.reply.add(token, text, self._usage.after(self.earlier)):
            await self.emit(events)
        return not self._ended
