"""The exact account of what an engine holds under one id, and what of it a new prompt can use."""

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate

from kvmesh.prefix import Tokens
from kvmesh_worker.pipe.vocabulary import Vocabulary

# No text has this byte.
_CONTROL = b"\xff"


@dataclass
class Conversation:
    tokens: Tokens = field(default_factory=Tokens)
    # The last prompt as it was rendered, and where in `tokens` the same text ends and the reply begins.
    prompt: Tokens = field(default_factory=Tokens)
    reply_start: int = 0


def _spelled(vocabulary: Vocabulary, tokens: Tokens) -> list[bytes]:
    """A control token differs from the text of its name."""
    return [_CONTROL * (id in vocabulary.controls) + vocabulary.piece(id) for id in tokens.ids()]


def continued(held: Conversation, prompt: Tokens, vocabulary: Vocabulary) -> Tokens:
    """The prompt's text in tokens that begin with those held, if it goes on from there; else the prompt. Blocking.

    A reply that comes back as text seldom has the tokens that were generated, and many templates trim it.
    """
    # The last request was cancelled inside its prompt.
    if len(held.tokens) < held.reply_start:
        return prompt
    same = held.prompt.shared_with(prompt)
    asked = b"".join(_spelled(vocabulary, held.prompt[same:]))
    reply = b"".join(_spelled(vocabulary, held.tokens[held.reply_start :]))
    pieces = _spelled(vocabulary, prompt[same:])
    text = b"".join(pieces)
    if text.startswith(asked + reply):
        end = len(asked + reply)
    elif text.startswith(asked + reply.strip() + _CONTROL):
        end = len(asked + reply.strip())
    else:
        return prompt
    starts = [0, *accumulate(map(len, pieces))]
    following = bisect_left(starts, end)
    # One of the prompt's tokens may reach across the end of what is held.
    bridge = _spell_exactly(vocabulary, text[end : starts[following]])
    if bridge is None or end == len(text):
        return prompt
    return held.tokens + bridge + prompt[same + following :]


def _spell_exactly(vocabulary: Vocabulary, text: bytes) -> Tokens | None:
    ids = []
    while text:
        found = next((text[:size] for size in range(len(text), 0, -1) if text[:size] in vocabulary.ids), None)
        if not found:
            return None
        ids.append(vocabulary.ids[found])
        text = text[len(found) :]
    return Tokens.of(ids)
