"""Recognises a conversation's next turn from the request's own bytes, so that it can start without being rendered.

Rendering a long prompt takes as long as the engine takes to answer it from its slot.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
from msgspec import Raw

from kvmesh.prefix import digest

# Fields that do not reach the chat template. Any other, known to us or not, is part of the transcript.
_NOT_RENDERED = frozenset(
    (
        *("messages", "prompt", "model", "user", "metadata", "store", "stream", "stream_options", "stop", "seed", "n"),
        *("max_tokens", "max_completion_tokens", "n_predict", "logprobs", "top_logprobs", "logit_bias", "ignore_eos"),
        *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repeat_penalty"),
        *("timings_per_token", "thinking_budget_tokens", "cache_salt", "prompt_cache_key"),
    )
)
# Beside more new text than this, rendering takes no time to speak of, and it may find a better start.
_NEW_BYTES = 1024
_NEW_SHARE = 0.2


@dataclass(frozen=True)
class Transcript:
    settings: bytes
    text: bytes
    # Turns that end before this were followed by others, which ran elsewhere.
    previous_end: int = 0

    @classmethod
    def of_chat(cls, context: Sequence[bytes], fields: Mapping[str, Raw], roles: Sequence[str]) -> Transcript:
        """Transcripts with another `context`, such as another tenant's, never follow each other."""
        messages = msgspec.json.decode(fields["messages"], type=list[Raw])
        last_reply = max((index for index, role in enumerate(roles) if role == "assistant"), default=0)
        return cls(_settings(context, fields), b"".join(messages), sum(map(len, messages[:last_reply])))

    @classmethod
    def of_completion(cls, context: Sequence[bytes], fields: Mapping[str, Raw]) -> Transcript:
        # Without its closing quote or bracket, a prompt is the beginning of one that continues it.
        return cls(_settings(context, fields), bytes(fields["prompt"])[:-1])

    def _turn(self, length: int) -> bytes:
        return length.to_bytes(4, "little") + digest(self.settings, self.text[:length])

    @cached_property
    def turn(self) -> bytes:
        return self._turn(len(self.text))

    @property
    def most_new_bytes(self) -> int:
        """That it may add to a turn which it follows."""
        return max(_NEW_BYTES, int(len(self.text) * _NEW_SHARE))

    @property
    def adds_little(self) -> bool:
        return len(self.text) - self.previous_end <= self.most_new_bytes

    @property
    def predecessor(self) -> bytes:
        """The turn that was answered by this one's last reply."""
        return self._turn(self.previous_end) if self.previous_end else b""

    def follows(self, turn: bytes, *, any_length: bool = False) -> int:
        """The length of that turn if this one repeats or directly continues it, else 0."""
        length, size = int.from_bytes(turn[:4], "little"), len(self.text)
        shortest = max(self.previous_end, 0 if any_length else size - self.most_new_bytes)
        return length if shortest <= length <= size and turn == self._turn(length) else 0


def _settings(context: Sequence[bytes], fields: Mapping[str, Raw]) -> bytes:
    rendered = {name: fields[name] for name in sorted(fields.keys() - _NOT_RENDERED)}
    return digest(*context, msgspec.json.encode(rendered))
