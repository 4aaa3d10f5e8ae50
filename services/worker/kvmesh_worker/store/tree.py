"""The prefix tree of a store: what matches a prompt, what a save adds, and what goes first. No I/O."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import islice

from kvmesh.prefix import CHUNK_TOKENS, Name, Tokens, rewinds
from kvmesh_worker.store.chunk import Chunk, Kind
from kvmesh_worker.store.eviction import EvictionOrder
from kvmesh_worker.store.thinning import thinned_out

# Sharing fewer rows than this is not worth reading a second file for.
_MIN_SHARED = 8
_NEARLY = 7 / 8


@dataclass(frozen=True)
class Piece:
    """The rows of `chunk` from its first up to position `stop`."""

    chunk: Chunk
    stop: int


@dataclass(frozen=True)
class Match:
    """The pieces that make up a prefix, in order, and the checkpoint at its end if the namespace needs one."""

    pieces: tuple[Piece, ...] = ()
    checkpoint: Chunk | None = None

    @property
    def last(self) -> Chunk:
        """The chunk that depends on all the others."""
        return self.checkpoint or self.pieces[-1].chunk

    @property
    def length(self) -> int:
        return self.pieces[-1].stop if self.pieces else 0


def _order(chunk: Chunk) -> bytes:
    return chunk.tokens.packed


class ChunkTree:
    """Every chunk's dependency is in the tree, so whatever matches can be assembled."""

    def __init__(self, order: EvictionOrder | None = None) -> None:
        # In order of addition, so a chunk comes after those that it depends on.
        self.chunks: dict[Name, Chunk] = {}
        # Those that have chunks, and how many.
        self.namespaces: Counter[Name] = Counter()
        self.disk_bytes = 0
        self.order = order or EvictionOrder()
        self.used, self.leaves = self.order.used, self.order.leaves
        # Sorted by tokens, which puts a prompt's best match next to where the prompt would go.
        self._children: dict[Name, list[Chunk]] = {}
        self._checkpoints: dict[Name, list[Chunk]] = {}
        # Of the children, those that are not whole.
        self._tails: dict[Name, list[Chunk]] = {}
        self._dependents: dict[Name, set[Name]] = {}

    def accepts(self, chunk: Chunk) -> bool:
        """Whether the chunk is new and fits onto what is here."""
        if chunk.name in self.chunks:
            return False
        if chunk.base:
            base = self.chunks.get(chunk.base)
            return (
                base is not None
                and base.kind == Kind.ROWS
                and (base.namespace, base.parent, base.start) == (chunk.namespace, chunk.parent, chunk.start)
                and base.tokens.shared_with(chunk.tokens) >= chunk.shared
            )
        if parent := self.chunks.get(chunk.parent):
            return parent.whole and (parent.namespace, parent.end) == (chunk.namespace, chunk.start)
        return chunk.parent == chunk.namespace and chunk.start == 0

    def add(self, chunk: Chunk, used: float) -> None:
        self.chunks[chunk.name] = chunk
        self.namespaces[chunk.namespace] += 1
        self.disk_bytes += chunk.disk_bytes
        self.order.add(chunk, self.chunks.get(chunk.dependency), used)
        self._dependents.setdefault(chunk.dependency, set()).add(chunk.name)
        for family in self._families(chunk):
            insort(family.setdefault(chunk.parent, []), chunk, key=_order)

    def _families(self, chunk: Chunk) -> tuple[dict[Name, list[Chunk]], ...]:
        if chunk.whole:
            return (self._children,)
        return (self._children, self._tails) if chunk.kind == Kind.ROWS else (self._checkpoints,)

    def remove(self, name: Name) -> list[Chunk]:
        """Removes a chunk with all that depends on it, and returns them, dependents first."""
        doomed = [name] if name in self.chunks else []
        for each in doomed:
            doomed.extend(self._dependents.get(each, ()))
        return [self._remove_leaf(each) for each in reversed(doomed)]

    def _remove_leaf(self, name: Name) -> Chunk:
        chunk = self.chunks.pop(name)
        self.disk_bytes -= chunk.disk_bytes
        self.namespaces[chunk.namespace] -= 1
        if not self.namespaces[chunk.namespace]:
            del self.namespaces[chunk.namespace]
        for family in self._families(chunk):
            siblings = family[chunk.parent]
            del siblings[bisect_left(siblings, _order(chunk), key=_order)]
            if not siblings:
                del family[chunk.parent]
        dependents = self._dependents[dependency := chunk.dependency]
        dependents.remove(name)
        if not dependents:
            del self._dependents[dependency]
        self.order.remove(name, dependency, last_dependent=not dependents)
        return chunk

    def evict(self, down_to: float, pinned: Container[Name], now: float, idle_seconds: float = 0) -> list[Chunk]:
        """Removes leaves until the chunks take that many bytes, or no leaf may go, and returns them."""
        evicted = []
        while self.disk_bytes > down_to and (name := self.order.victim(pinned, now, idle_seconds)):
            evicted.append(self._remove_leaf(name))
        return evicted

    def mark_copied(self, match: Match) -> None:
        """A peer has taken the match, so it goes early here, as do the ends of the prompts that it nearly covers."""
        left_behind = [match.last.name]
        for name in left_behind:
            later = self._dependents.get(name, ())
            left_behind += (each for each in later if _NEARLY * self.chunks[each].prompt_end <= match.length)
        for name in (*(chunk.name for chunk in self.files_of(match)), *left_behind):
            self.order.copied(name)

    def children(self, parent: Name) -> list[Chunk]:
        return self._children.get(parent, [])

    def roots(self, namespace: Name) -> list[Name]:
        """The chunks on which all others of the namespace depend."""
        return list(self._dependents.get(namespace, ()))

    def match(self, namespace: Name, tokens: Tokens) -> Match:
        """The longest prefix that can be restored."""
        rows = self.rows(namespace, tokens)
        if rewinds(namespace):
            return rows
        if not (checkpoints := self._checkpoints_near(namespace, tokens, rows)[0]):
            return Match()
        last = checkpoints[-1]
        return Match(
            (*(piece for piece in rows.pieces if piece.stop <= last.start), *self._pieces(last, last.end)), last
        )

    def _checkpoints_near(self, namespace: Name, tokens: Tokens, rows: Match) -> tuple[list[Chunk], list[Chunk]]:
        """The checkpoints that `tokens` pass through, in order, and those that they pass by within a chunk."""
        parents = [namespace, *(piece.chunk.name for piece in rows.pieces if piece.stop % CHUNK_TOKENS == 0)]
        through: list[Chunk] = []
        by: list[Chunk] = []
        for checkpoint in (each for parent in parents for each in self._checkpoints.get(parent, ())):
            (through if tokens[checkpoint.start : checkpoint.end] == checkpoint.tokens else by).append(checkpoint)
        return through, by

    def fork(self, namespace: Name, tokens: Tokens) -> int:
        """Where these tokens part from an earlier prompt, or 0."""
        rows = self.rows(namespace, tokens)
        return rows.length if rows.pieces and rows.length < rows.last.prompt_end else 0

    def rows(self, namespace: Name, tokens: Tokens) -> Match:
        """The longest prefix whose rows are stored, to the token."""
        pieces: list[Piece] = []
        parent = namespace
        for start in range(0, len(tokens), CHUNK_TOKENS):
            block, siblings = tokens[start : start + CHUNK_TOKENS], self.children(parent)
            at = bisect_left(siblings, block.packed, key=_order)
            best: Chunk | None
            if at < len(siblings) and siblings[at].tokens == block:
                best, count = siblings[at], len(block)
            else:
                best, count = _closest(siblings[max(0, at - 1) : at + 1], block)
            if not best:
                break
            pieces += self._pieces(best, start + count)
            if count < CHUNK_TOKENS:
                break
            parent = best.name
        return Match(tuple(pieces))

    def _pieces(self, chunk: Chunk, stop: int) -> list[Piece]:
        pieces = []
        while True:
            if chunk.first < stop:
                pieces.append(Piece(chunk, stop))
                stop = chunk.first
            if not chunk.base:
                return pieces[::-1]
            chunk = self.chunks[chunk.base]

    def files_of(self, match: Match) -> list[Chunk]:
        """The chunks that another store needs in order to hold a match, each after its dependency."""
        needed: dict[Name, Chunk] = {}
        for last in (*(piece.chunk for piece in match.pieces), *filter(None, [match.checkpoint])):
            chain = [last]
            while chain[-1].base:
                chain.append(self.chunks[chain[-1].base])
            needed.update((chunk.name, chunk) for chunk in reversed(chain))
        return list(needed.values())

    def tokens_to(self, name: Name) -> Tokens:
        """The whole sequence that ends with this chunk."""
        blocks = []
        while chunk := self.chunks.get(name):
            blocks.append(chunk.tokens.packed)
            name = chunk.parent
        return Tokens(b"".join(reversed(blocks)))

    def plan(self, namespace: Name, tokens: Tokens, prompt_end: int, token_bytes: int) -> list[Chunk]:
        """The chunks to add, in order, so that all rows of `tokens` are stored."""
        match = self.rows(namespace, tokens)
        if match.length == len(tokens):
            return []
        first = match.length - match.length % CHUNK_TOKENS
        parent = next((piece.chunk.name for piece in match.pieces if piece.stop == first), namespace)
        chunks = []
        for start in range(first, len(tokens), CHUNK_TOKENS):
            block = tokens[start : start + CHUNK_TOKENS]
            chunks.append(Chunk(namespace, parent, start, block, prompt_end, len(block) * token_bytes))
            parent = chunks[-1].name
        fork = chunks[0]
        base, shared = _closest(self._lasting_neighbours(fork), fork.tokens)
        if base and shared >= _MIN_SHARED:
            owner, size = self._pieces(base, first + shared)[-1].chunk, (len(fork.tokens) - shared) * token_bytes
            chunks[0] = replace(fork, base=owner.name, shared=shared, payload_bytes=size)
        return chunks

    def _lasting_neighbours(self, chunk: Chunk) -> list[Chunk]:
        """On each side of where a new chunk goes, the nearest sibling that it does not replace."""
        siblings = self.children(chunk.parent)
        at = bisect_left(siblings, _order(chunk), key=_order)
        sides = (map(siblings.__getitem__, side) for side in (range(at)[::-1], range(at, len(siblings))))
        return [each for side in sides for each in islice((s for s in side if not self._replaces(chunk, s)), 1)]

    def plan_checkpoint(self, namespace: Name, tokens: Tokens, prompt_end: int, size: int, kind: Kind) -> Chunk | None:
        """The checkpoint at the end of `tokens`; None unless their rows are stored."""
        rows = self.rows(namespace, tokens)
        if rows.length < len(tokens):
            return None
        base, block = rows.last, tokens[rows.last.start :]
        return Chunk(namespace, base.parent, base.start, block, prompt_end, size, base.name, len(block), kind)

    def replaced_by(self, chunk: Chunk) -> list[Name]:
        """What a chunk that has just been added makes worthless."""
        if chunk.kind == Kind.ROWS:
            return [tail.name for tail in self._tails.get(chunk.parent, ()) if self._replaces(chunk, tail)]
        tokens = self.tokens_to(chunk.name)
        through, by = self._checkpoints_near(chunk.namespace, tokens, self.rows(chunk.namespace, tokens))
        stale = [old for old in by if old.prompt_end < old.end and _continues(chunk, tokens[old.start :], old)]
        return [old.name for old in (*stale, *thinned_out(through))]

    def _replaces(self, chunk: Chunk, tail: Chunk) -> bool:
        if tail.whole or tail.name not in self.leaves or tail.name == chunk.name:
            return False
        return chunk.tokens.packed.startswith(tail.tokens.packed) or _continues(chunk, chunk.tokens, tail)


def _continues(new: Chunk, tokens: Tokens, old: Chunk) -> bool:
    """Whether `new`, with `tokens` from where `old` starts, is a later turn: the old reply was replayed differently."""
    prompt = old.tokens[: max(0, old.prompt_end - old.start)]
    return new.prompt_end > old.prompt_end and tokens.packed.startswith(prompt.packed)


def _closest(chunks: list[Chunk], tokens: Tokens) -> tuple[Chunk | None, int]:
    scored = ((chunk, chunk.tokens.shared_with(tokens)) for chunk in chunks)
    return max((pair for pair in scored if pair[1]), key=lambda pair: pair[1], default=(None, 0))
