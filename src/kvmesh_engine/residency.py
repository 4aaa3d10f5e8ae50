"""Which blocks stay on the compute device."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from kvmesh.errors import SetupError
from kvmesh_engine.config import Mode

_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class Residency:
    resident: frozenset[int]
    room: float
    """For streaming, as a multiple of the largest streamed block."""
    peak: int


def plan(sizes: Sequence[int], budget: int, mode: Mode, rooms: Sequence[float]) -> Residency:
    """Streams the fewest bytes, with the first of `rooms` that fits. Resident blocks are spread evenly, so that they
    compute while a streamed one loads."""
    needed = sum(sizes)
    if mode != "layer" and needed <= budget:
        return Residency(frozenset(range(len(sizes))), 0, needed)
    for room in rooms if mode != "full" else ():
        # It can pay to keep the largest blocks, such as an embedding, and stream the rest through less room.
        limits = sorted(set(sizes)) if mode == "auto" else [max(sizes)]
        plans = [_fill(sizes, budget if mode == "auto" else 0, room, limit) for limit in limits]
        if fitting := [plan for plan in plans if plan.peak <= budget]:
            return max(fitting, key=lambda plan: sum(sizes[index] for index in plan.resident))
        needed = min(plan.peak for plan in plans)
    needed = min(needed, sum(sizes)) if mode == "auto" else needed
    purpose = "keeping every layer resident" if mode == "full" else "streaming this model"
    raise SetupError(
        f"a memory budget of {budget / 1e6:g}MB is too small: {purpose} needs at least {ceil(needed / 1e4) / 100:g}MB"
    )


def _fill(sizes: Sequence[int], budget: int, room: float, limit: int) -> Residency:
    resident = {index for index, size in enumerate(sizes) if size > limit}
    peak = sum(sizes[index] for index in resident) + ceil(room * limit)
    for index in sorted(range(len(sizes)), key=lambda index: index * _GOLDEN_RATIO % 1):
        if index not in resident and peak + sizes[index] <= budget:
            resident.add(index)
            peak += sizes[index]
    return Residency(frozenset(resident), room, peak)
