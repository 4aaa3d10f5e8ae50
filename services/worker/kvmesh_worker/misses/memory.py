"""The prompts that a worker has computed lately, whether or not their state is still there. No I/O."""

import heapq
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kvmesh.prefix import TOKEN_BYTES, Name, Tokens, scoped
from kvmesh_worker.engine import Request
from kvmesh_worker.misses import likeness
from kvmesh_worker.slots import BOUNDARY_MARGIN
from kvmesh_worker.store.tree import ChunkTree

MOST_PROMPTS = 1024
MOST_BYTES = 64 << 20
_END_BYTES = 64 * TOKEN_BYTES

# A tenant and a salt.
Owner = tuple[bytes, bytes]


@dataclass(eq=False)
class Seen:
    """A prompt. It stands for the earlier turns of its conversation too."""

    namespace: Name
    # Only its beginning, while there is a `request`.
    tokens: Tokens
    length: int
    # None for one that was found in the store, which knows namespaces only.
    owner: Owner | None = None
    # If it ran without being rendered.
    request: Request | None = field(default=None, repr=False)
    turn: bytes = b""
    # Its messages from the assistant.
    replies: float = math.inf
    # The tokens of its reply, if that began with reasoning.
    reasoned: int = 0
    # Whether it followed another request.
    later_turn: bool = False
    ended: float = -math.inf
    size: int = field(init=False)

    def __post_init__(self) -> None:
        # The tokens, their runs and the request.
        self.size = 8 * self.length + (sum(map(len, self.request.fields.values())) if self.request else 0)

    @cached_property
    def runs(self) -> likeness.Runs:
        return np.sort(likeness.runs(self.tokens))

    def complete(self, tokens: Tokens) -> None:
        self.tokens, self.request = tokens, None
        vars(self).pop("runs", None)


class Memory:
    def __init__(self, roots: Collection[Name] = ()) -> None:
        """`roots` are the namespaces of the engines that have used the store."""
        self._roots = roots
        # The oldest first.
        self._prompts: dict[Seen, None] = {}
        self._bytes = 0

    def add(self, seen: Seen, *, replacing: Seen | None = None) -> None:
        if not seen.length or seen.size > MOST_BYTES // 2:
            return
        if replacing in self._prompts:
            self._remove(replacing)
        self._prompts[seen] = None
        self._bytes += seen.size
        while self._bytes > MOST_BYTES or len(self._prompts) > MOST_PROMPTS:
            self._remove(next(iter(self._prompts)))

    def _remove(self, seen: Seen) -> None:
        del self._prompts[seen]
        self._bytes -= seen.size

    def add_stored(self, tree: ChunkTree, ends: Iterable[Name]) -> None:
        """Adds the prompts of the sequences that end with these chunks, as far as they fit, the last used first."""
        found, room = [], MOST_BYTES
        for name in heapq.nlargest(MOST_PROMPTS, ends, key=tree.used.__getitem__):
            chunk = tree.chunks[name]
            tokens = tree.tokens_to(name)[: chunk.prompt_end]
            found.append(Seen(chunk.namespace, tokens, len(tokens)))
            if (room := room - found[-1].size) < 0:
                break
        for seen in reversed(found):
            self.add(seen)

    def forget(self, doomed: Callable[[Name], bool]) -> None:
        for seen in [seen for seen in self._prompts if doomed(seen.namespace)]:
            self._remove(seen)

    def of(self, owner: Owner, namespace: Name, before: float) -> list[Seen]:
        """The owner's prompts that had ended by then, in any namespace, the latest first."""
        kin = {namespace, *(scoped(root, *owner) for root in self._roots)}
        prompts = (seen for seen in reversed(self._prompts) if seen.ended <= before)
        return [seen for seen in prompts if (seen.owner == owner if seen.owner else seen.namespace in kin)]

    def with_turn(self, namespace: Name, turn: bytes) -> Seen | None:
        return next(
            (seen for seen in reversed(self._prompts) if (seen.turn, seen.namespace) == (turn, namespace)), None
        )

    def extended_by(self, namespace: Name, prompt: Tokens, header: int) -> Seen | None:
        """The longest prompt that this one begins with, but for its last `header` tokens, and as far as it is known."""

        def extended(seen: Seen) -> bool:
            stem = memoryview(seen.tokens.packed)[: max(0, seen.length - header) * TOKEN_BYTES]
            # Any prompt may begin with a few given tokens.
            if len(stem) <= BOUNDARY_MARGIN * TOKEN_BYTES:
                return False
            # The end first, since all of them may begin with one long system prompt.
            end = stem[-_END_BYTES:]
            return prompt.packed.startswith(end, len(stem) - len(end)) and prompt.packed.startswith(stem)

        found = (seen for seen in self._prompts if seen.namespace == namespace and extended(seen))
        return max(found, key=lambda seen: seen.length, default=None)
