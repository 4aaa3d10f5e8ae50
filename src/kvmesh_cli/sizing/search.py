"""Which context the probe tries next. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from kvmesh_worker.sizing.memory import CONTEXT_STEP, Footprint, footprint
from kvmesh_worker.sizing.plan import largest
from kvmesh_worker.sizing.settings import HOST, Settings

_FINEST, _COARSEST = 1024, 7168


class Verdict(StrEnum):
    OK = "ok"
    # It works, but the engine gave less context than it was asked for.
    CAPPED = "capped"
    SLOW = "slow"
    OUT_OF_MEMORY = "out of memory"
    FAILED = "failed"


@dataclass(frozen=True)
class Trial:
    kv_type: str
    context: int
    verdict: Verdict
    tokens_per_second: float = 0
    full_tokens_per_second: float | None = None
    memory_bytes: int = 0
    vram_bytes: int = 0
    detail: str = ""

    @property
    def works(self) -> bool:
        return self.verdict in (Verdict.OK, Verdict.CAPPED)


def bracket(trials: Sequence[Trial]) -> tuple[Trial | None, Trial | None]:
    """The longest context that works, and the shortest that does not."""
    ordered = sorted(trials, key=lambda trial: trial.context)
    return next((t for t in reversed(ordered) if t.works), None), next((t for t in ordered if not t.works), None)


def resolution(context: int) -> int:
    """How close the answer is to a context that fails."""
    return _whole(min(_COARSEST, max(_FINEST, context // 8)))


def _whole(tokens: int) -> int:
    return tokens // CONTEXT_STEP * CONTEXT_STEP


def next_context(trials: Sequence[Trial], most: int, estimate: int) -> int | None:
    """`trials` are one KV type's, beginning with its baseline. None ends the search.

    A right estimate takes two launches, one on each side of it. After a wrong one the steps double, up to a bisection.
    """
    best, failure = bracket(trials)
    if not best or best.context >= most or any(trial.verdict == Verdict.CAPPED for trial in trials):
        return None
    low, step = best.context, resolution(best.context)
    passed = sum(trial.works for trial in trials)
    below_estimate = _whole(estimate - resolution(estimate) // 2)
    if not failure:
        return most if estimate >= most else min(most, max(below_estimate, low + (step << max(0, passed - 3))))
    high = failure.context
    if high - low <= step:
        return None
    middle = _whole((low + high) // 2)
    # The estimate is of memory, so it says nothing about where the engine turns slow.
    if failure.verdict != Verdict.OUT_OF_MEMORY or passed > 1:
        return middle
    if low < below_estimate and estimate < high - step and len(trials) == 2:
        return below_estimate
    return max(middle, _whole(high - (resolution(high - resolution(high)) << 2 * (len(trials) - 2)) + CONTEXT_STEP - 1))


def estimate(settings: Settings, layers: int, memory: int, known: Trial, most: int, *, full: bool) -> int:
    """The longest context that the plan sees room for, corrected by what a real launch used."""

    def host(uses: Footprint) -> int:
        shared = sum(uses[gpu.name].total for gpu in settings.gpus if gpu.unified)
        return shared + (uses[HOST].peak if full else uses[HOST].total)

    expected = footprint(settings, 1, known.context, layers)
    host_error = known.memory_bytes - host(expected)
    gpu_error = known.vram_bytes and known.vram_bytes - sum(expected[gpu.name].total for gpu in settings.gpus)

    def fits(context: int) -> bool:
        uses = footprint(settings, 1, context, layers)
        return host(uses) + host_error <= memory and all(
            uses[gpu.name].total + gpu_error / len(settings.gpus) <= gpu.free for gpu in settings.gpus
        )

    return largest(range(CONTEXT_STEP, most + CONTEXT_STEP, CONTEXT_STEP), fits) or 0
