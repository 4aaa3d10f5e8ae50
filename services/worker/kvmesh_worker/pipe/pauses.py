"""How an engine without `cancel` is halted: by stop ids at which it pauses. Blocking.

A stop token does not enter KV, so a reply goes on unchanged when that token is sent as the next request.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

from kvmesh_worker.pipe.vocabulary import Vocabulary

# An abandoned reply within both of these is simply waited out.
_SHORT_TOKENS, _SHORT_SECONDS = 512, 3
# Of each kind, to keep a line short.
_MOST_IDS = 1024
# Few tokens have more bytes.
_LONGEST_TAIL = 16


def needed(vocabulary: Vocabulary, stops: Sequence[str], most: int, token_seconds: float) -> frozenset[int]:
    """For a reply of up to `most` tokens."""
    short = most <= _SHORT_TOKENS and most * token_seconds <= _SHORT_SECONDS
    return at_stop_strings(vocabulary, stops) | (frozenset() if short else now_and_then(vocabulary))


@lru_cache(maxsize=64)
def at_stop_strings(vocabulary: Vocabulary, stops: Sequence[str]) -> frozenset[int]:
    """The tokens that can complete one of the strings.

    Of too many, those that hold a whole string, and then the earliest, which are the commonest.
    """
    if not stops:
        return frozenset()
    whole = [stop.encode() for stop in stops]
    tails = tuple({stop[-size:] for stop in whole for size in range(1, _LONGEST_TAIL + 1)})
    shown = [(id, piece) for id, piece in enumerate(vocabulary.pieces) if id not in vocabulary.controls]
    holding = [id for stop in whole for id, piece in shown if stop in piece]
    completing = dict.fromkeys([*sorted(holding), *(id for id, piece in shown if piece.startswith(tails))])
    return frozenset(islice(completing, _MOST_IDS))


@lru_cache(maxsize=1)
def now_and_then(vocabulary: Vocabulary) -> frozenset[int]:
    """The ends of sentences and lines and, for text that has none, an even sample of the common tokens."""
    ends = (id for id, piece in enumerate(vocabulary.pieces) if piece.endswith((b".", b"\n")) and len(piece) < 3)
    return frozenset([*ends, *range(0, len(vocabulary.pieces), 16)[:_MOST_IDS]])
