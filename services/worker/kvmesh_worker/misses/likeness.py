"""What two token sequences have in common after they part, found by hashing every run of a few tokens."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvmesh.prefix import TOKEN_BYTES, Tokens, common_prefix

# Unrelated texts rarely share a run this long, and a template's markup is shorter. A power of two.
RUN_TOKENS = 16
_PROBES = 256

Runs = NDArray[np.uint32]


def runs(tokens: Tokens) -> Runs:
    """For each position, a hash of the run that starts there."""
    hashes, width = np.frombuffer(tokens.packed, "<u4").astype(np.uint64), 1
    while width < RUN_TOKENS:
        hashes = (hashes[:-width] * np.uint64(0x9E3779B97F4A7C15) + hashes[width:]) * np.uint64(0xBF58476D1CE4E5B9)
        hashes ^= hashes >> np.uint64(32)
        width *= 2
    return hashes.astype(np.uint32)


def _among(wanted: Runs, ordered: Runs) -> NDArray[np.bool_]:
    if not len(ordered):
        return np.zeros(len(wanted), bool)
    found: NDArray[np.bool_] = ordered[np.searchsorted(ordered, wanted) % len(ordered)] == wanted
    return found


def sampled(wanted: Runs, ordered: Runs) -> int:
    """About how many of the `wanted` runs are among the sorted ones."""
    step = len(wanted) // _PROBES + 1
    return int(_among(wanted[::step], ordered).sum()) * step


@dataclass(frozen=True)
class Comparison:
    """Of a prompt with an earlier one."""

    # Where they part.
    position: int
    # The prompt's tokens after that which the earlier one has too, and where the last of them ends.
    overlap: int = 0
    reach: int = 0


def compare(prompt: Tokens, earlier: Tokens, ending: int) -> Comparison:
    """All prompts have their last `ending` tokens in common."""
    position = prompt.shared_with(earlier)
    ours, theirs = prompt[position:], earlier[position:]
    starts = np.flatnonzero(_among(runs(ours), np.sort(runs(theirs))))
    gaps = np.diff(starts)
    # Among billions of pairs some hashes are equal by chance, but not two in a row.
    starts, gaps = starts[1:][gaps == 1], np.diff(starts[1:][gaps == 1])
    if len(starts):
        overlap = int(np.minimum(gaps, RUN_TOKENS).sum()) + RUN_TOKENS
        return Comparison(position, overlap, position + int(starts[-1]) + RUN_TOKENS)
    suffix = common_prefix(ours.packed[::-1], theirs.packed[::-1]) // TOKEN_BYTES
    return Comparison(position, suffix, len(prompt)) if suffix > ending else Comparison(position)
