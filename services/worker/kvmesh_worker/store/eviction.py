"""Which leaf of the tree goes first: the one whose idle time, divided by its weight, is longest."""

import heapq
import math
from collections import defaultdict
from collections.abc import Container

from kvmesh.prefix import Name
from kvmesh_worker.store.chunk import Chunk

_MOST_TURNS = 8
# A peer has these rows too, so losing them costs a transfer and no computing.
_COPIED_WEIGHT = 1 / 8


class EvictionOrder:
    def __init__(self) -> None:
        self.used: dict[Name, float] = {}
        self.leaves: set[Name] = set()
        # How often the conversation went on before each chunk. Headers tell, so restarts and transfers keep this.
        self._turns: dict[Name, int] = {}
        self._weights: dict[Name, float] = {}
        # Leaves of one weight keep their order as time passes. Entries that are out of date are skipped.
        self._heaps: defaultdict[float, list[tuple[float, Name]]] = defaultdict(list)
        self._pushes = 0

    def weight(self, turns: int, *, copied: bool) -> float:
        """The odds that a conversation goes on grow with its turns, and fall about with the square of its pause."""
        return _COPIED_WEIGHT if copied else math.sqrt(1 + turns)

    def add(self, chunk: Chunk, dependency: Chunk | None, used: float) -> None:
        turns = 0
        if dependency:
            # A prompt that shares only the opening of an earlier one begins a conversation of its own.
            goes_on = chunk.prompt_end != dependency.prompt_end and 2 * chunk.first > dependency.prompt_end
            turns = min(_MOST_TURNS, self._turns[dependency.name] + goes_on)
            self.leaves.discard(dependency.name)
        self._turns[chunk.name] = turns
        self.leaves.add(chunk.name)
        self._set(chunk.name, used, self.weight(turns, copied=False))

    def touch(self, name: Name, now: float) -> None:
        self._set(name, now, max(self._weights[name], self.weight(self._turns[name], copied=False)))

    def copied(self, name: Name) -> None:
        self._set(name, self.used[name], self.weight(self._turns[name], copied=True))

    def remove(self, name: Name, dependency: Name, *, last_dependent: bool) -> None:
        self.leaves.remove(name)
        used, weight, _ = self.used.pop(name), self._weights.pop(name), self._turns.pop(name)
        if dependency in self.used:
            if last_dependent:
                self.leaves.add(dependency)
            # Only the last chunk of a match is marked as used, so the mark moves up as chunks go.
            self._set(dependency, max(self.used[dependency], used), max(self._weights[dependency], weight))

    def _set(self, name: Name, used: float, weight: float) -> None:
        self.used[name], self._weights[name] = used, weight
        if name in self.leaves:
            heapq.heappush(self._heaps[weight], (used, name))
            self._pushes += 1
            if self._pushes > 2 * len(self.leaves) + 1024:
                self._rebuild()

    def _rebuild(self) -> None:
        self._heaps, self._pushes = defaultdict(list), 0
        for name in self.leaves:
            heapq.heappush(self._heaps[self._weights[name]], (self.used[name], name))

    def _oldest(self, weight: float, pinned: Container[Name]) -> tuple[float, Name] | None:
        heap, skipped, oldest = self._heaps[weight], [], None
        while heap and not oldest:
            used, name = heap[0]
            if name not in self.leaves or self.used[name] != used or self._weights[name] != weight:
                heapq.heappop(heap)
            elif name in pinned:
                skipped.append(heapq.heappop(heap))
            else:
                oldest = heap[0]
        for entry in skipped:
            heapq.heappush(heap, entry)
        return oldest

    def victim(self, pinned: Container[Name], now: float, idle_seconds: float) -> Name | None:
        """With `idle_seconds`, only a leaf that has been idle for at least that long."""
        victim, highest = None, -math.inf
        for weight in self._heaps:
            if oldest := self._oldest(weight, pinned):
                idle = now - oldest[0]
                if idle / weight > highest and (idle >= idle_seconds or not idle_seconds):
                    victim, highest = oldest[1], idle / weight
        return victim
