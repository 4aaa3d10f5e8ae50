"""How an engine without `cancel` is halted: by stop ids at which it pauses. Blocking.

A stop token does not enter KV, so a reply goes on unchanged when that token is sent as the next request.
"""

import heapq
from collections.abc import Sequence
from functools import lru_cache

from kvmesh_worker.pipe.vocabulary import Vocabulary

# An abandoned reply of up to this many tokens is simply waited out.
LONGEST_PIECE = 1024
# Of each kind, to keep a line short.
_MOST_IDS = 1024


@lru_cache(maxsize=64)
def at_stop_strings(vocabulary: Vocabulary, stops: Sequence[str]) -> frozenset[int]:
    """The tokens that can complete one of the strings; of too many, the earliest, which are the commonest."""
    whole, longest = [stop.encode() for stop in stops], max(map(len, vocabulary.pieces))
    tails = tuple({stop[-size:] for stop in whole for size in range(1, min(len(stop), longest) + 1)})
    shown = ((id, piece) for id, piece in enumerate(vocabulary.pieces) if id not in vocabulary.controls)
    completing = (id for id, piece in shown if piece.startswith(tails) or any(map(piece.__contains__, whole)))
    return frozenset(heapq.nsmallest(_MOST_IDS, completing))


@lru_cache(maxsize=1)
def now_and_then(vocabulary: Vocabulary) -> frozenset[int]:
    """The ends of sentences and lines and, for text that has none, an even sample of the common tokens."""
    ends = (id for id, piece in enumerate(vocabulary.pieces) if piece.endswith((b".", b"\n")) and len(piece) < 3)
    return frozenset([*ends, *range(0, len(vocabulary.pieces), 16)[:_MOST_IDS]])
