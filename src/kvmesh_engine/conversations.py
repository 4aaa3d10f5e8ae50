"""Answers the protocol's commands from the conversations that the engine holds."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from random import Random

import msgspec
import torch
from torch import Tensor

from kvmesh.prefix import digest
from kvmesh_engine import protocol
from kvmesh_engine.decoder import Decoder
from kvmesh_engine.kv import KvCache, describe
from kvmesh_engine.protocol import Refusal, Request, Reset, Stats, Transfer, Trim
from kvmesh_engine.sampling import sample

_PLANE_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

Say = Callable[[str], None]


class _Cancelled(Exception):
    pass


@dataclass
class _Conversation:
    kv: KvCache
    owed: list[int] = field(default_factory=list)
    """The last token emitted. It counts as held, and is computed with whatever follows, which saves a pass."""

    @property
    def held(self) -> int:
        return self.kv.length + len(self.owed)


class Conversations:
    """`hashes` are those of the model's files."""

    def __init__(self, decoder: Decoder, capacity: int, hashes: Sequence[str]) -> None:
        self._decoder, self._capacity, self._hashes = decoder, capacity, hashes
        self._held: dict[str, _Conversation] = {}

    def features(self) -> str:
        shape, model = self._decoder.kv_shape, self._decoder.model
        features = {
            "commands": protocol.COMMANDS,
            "sampling": protocol.SAMPLING,
            "context": shape.length,
            "conversations": self._capacity,
            "vocabulary": model.vocabulary,
            # Stored chunks are found by this name, so it must change only when the rows do.
            "identity": digest(b"kvmesh engine", msgspec.json.encode([self._hashes, model, str(shape.dtype)])).hex(),
            "planes": [(_PLANE_TYPES[shape.dtype], shape.row_bytes)] * 2 * shape.layers,
        }
        return f"[engine] features {msgspec.json.encode(features).decode()}"

    def answer(self, command: Request | Reset | Trim | Transfer | Stats, say: Say) -> str:
        """Returns the command's last line."""
        match command:
            case Request():
                return self._request(command, say)
            case Reset():
                self._held.pop(command.id, None)
                return "RESET_OK"
            case Trim():
                return f"TRIM_OK {self._trim(command)}"
            case Transfer():
                return self._save(command) if command.saves else self._restore(command)
            case Stats():
                runner = self._decoder.runner
                report = runner.statistics.report() | {"memory": runner.memory()}
                if self._held:
                    report["kv_cache"] = describe(self._decoder.kv_shape, [held.kv for held in self._held.values()])
                return f"STATS {msgspec.json.encode(report).decode()}"

    def _find(self, id: str) -> _Conversation:
        """A new one takes a place only once its command has succeeded."""
        if id not in self._held and len(self._held) >= self._capacity:
            raise Refusal("too_many_conversations")
        return self._held.get(id) or _Conversation(self._decoder.new_kv())

    def _request(self, request: Request, say: Say) -> str:
        if not request.tokens:
            raise Refusal("no_tokens")
        if min(request.tokens) < 0 or max(request.tokens) >= self._decoder.model.vocabulary:
            raise Refusal("token_out_of_range")
        conversation, context = self._find(request.id), self._decoder.kv_shape.length
        if conversation.held + len(request.tokens) >= context:
            raise Refusal("context_window_full")
        before = conversation.kv.length, conversation.owed
        random, count, started = Random(request.sampling.seed), 0, time.perf_counter()
        prompted = None
        try:
            with suppress(_Cancelled):
                logits = self._append(conversation, request, request.tokens)
                prompted = time.perf_counter()
                while logits is not None:
                    token, count = sample(logits.numpy(), request.sampling, random), count + 1
                    say(f"TOKEN {token} {(time.perf_counter() - prompted) * 1000:.2f}")
                    if token in request.stop_ids:
                        break
                    conversation.owed = [token]
                    if count == request.max_new or conversation.held == context:
                        break
                    logits = self._append(conversation, request, [])
        except Exception:
            conversation.kv.length, conversation.owed = before
            raise
        self._held[request.id] = conversation
        ended = time.perf_counter()
        prompted = prompted or ended
        return f"DONE {count} {(ended - prompted) * 1000:.2f} {conversation.held} {(prompted - started) * 1000:.2f}"

    def _append(self, conversation: _Conversation, request: Request, tokens: list[int]) -> Tensor | None:
        def check() -> None:
            if request.cancelled.is_set():
                raise _Cancelled

        tokens, sweep, logits = conversation.owed + tokens, self._decoder.sweep, None
        for first in range(0, len(tokens), sweep):
            wanted = bool(request.max_new) and first + sweep >= len(tokens)
            part = tokens[first : first + sweep]
            logits = self._decoder.forward(conversation.kv, part, logits=wanted, between_batches=check)
            conversation.owed = []
        return logits

    def _trim(self, trim: Trim) -> int:
        if not (conversation := self._held.get(trim.id)):
            return 0
        if trim.tokens < conversation.held:
            conversation.kv.length, conversation.owed = trim.tokens, []
        return conversation.held

    def _save(self, save: Transfer) -> str:
        conversation = self._held.get(save.id) or _Conversation(self._decoder.new_kv())
        if save.tokens > conversation.held:
            raise Refusal(f"only {conversation.held} tokens are held")
        if save.tokens > conversation.kv.length:
            self._decoder.forward(conversation.kv, conversation.owed, logits=False)
            conversation.owed = []
        with _open(save.path, "r+b") as file:
            conversation.kv.save(file.fileno(), save.tokens, save.offsets)
        return "SAVE_OK"

    def _restore(self, restore: Transfer) -> str:
        conversation = self._find(restore.id)
        self._held.pop(restore.id, None)
        with _open(restore.path, "rb") as file:
            conversation.kv.restore(file.fileno(), restore.tokens, restore.offsets)
        self._held[restore.id] = _Conversation(conversation.kv)
        return "RESTORE_OK"


def _open(path: str, mode: str) -> FileIO:
    # Opening a named pipe would otherwise wait for ever.
    return FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
