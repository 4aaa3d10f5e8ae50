"""Which of a conversation's checkpoints are worth their disk."""

from collections.abc import Sequence
from itertools import pairwise

from kvmesh_worker.store.chunk import Chunk, Kind


def thinned_out(path: Sequence[Chunk]) -> list[Chunk]:
    """Of the checkpoints along one sequence, in order, those to drop.

    One goes when the gap that it leaves is no wider than the gap's distance from the end. An edit then costs at most
    twice what it must compute anyway, and the number of checkpoints grows only with the logarithm of the length.
    """
    dropped, previous = [], 0
    for checkpoint, following in pairwise(path):
        if checkpoint.kind == Kind.CHECKPOINT and following.end - previous <= path[-1].end - following.end:
            dropped.append(checkpoint)
        else:
            previous = checkpoint.end
    return dropped
