"""What a system keeps on disk, beside what it has to."""

import resource
import tempfile
from collections.abc import Iterable
from itertools import pairwise, repeat
from pathlib import Path

from kvmesh.prefix import Tokens
from kvmesh.tasks import Notifier
from kvmesh_worker.store.store import ChunkStore

_BLOCK = 512


def written_bytes() -> int:
    """To disks, by all the processes that we have started and that have ended."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * _BLOCK


def stored_bytes(folder: Path | None) -> int:
    return sum(file.stat().st_blocks * _BLOCK for file in folder.rglob("*")) if folder else 0


def _unique_tokens(sequences: Iterable[Tokens]) -> int:
    ordered = sorted(sequences, key=lambda tokens: tokens.packed)
    return sum(len(later) - later.shared_with(earlier) for earlier, later in pairwise([Tokens(), *ordered]))


def unique_row_bytes(data_dir: Path, token_bytes: int) -> int:
    """The rows of the sequences in each worker's store, if every common beginning were there once."""
    trees = (ChunkStore(folder, Notifier(), quota=1 << 60).tree for folder in data_dir.glob("workers/*"))
    return token_bytes * sum(_unique_tokens(map(tree.tokens_to, tree.leaves)) for tree in trees)


def warm_free_memory(folder: Path, size: int) -> None:
    """A virtual machine can take ten times as long to write to memory that has lain free for a few seconds."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(repeat(bytes(1 << 20), 2 * size >> 20))
