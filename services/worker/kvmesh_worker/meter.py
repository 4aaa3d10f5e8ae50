"""Measures the rates of the cost model while the worker runs."""

import math
import time
from collections.abc import Sequence

from kvmesh.cost import Rates, band
from kvmesh_worker.engine import EngineFacts, Usage

_FIRST_COPY_RATE = 1.5e9
# A link that was found slow is not used, and so not measured, until this has passed.
_LINK_MEMORY_SECONDS = 120
# A depth's first estimate counts as a sample of this many tokens, since a few tokens show only a call's fixed cost.
_ESTIMATE_TOKENS = 64


class Pace:
    """Seconds a unit over about the last `window` units, so that large samples count for more than small ones."""

    def __init__(self, window: float, units: float = 0, seconds: float = 0) -> None:
        self._window, self._units, self._seconds = window, units, seconds

    def add(self, units: float, seconds: float) -> None:
        kept = math.exp(-units / self._window)
        self._units, self._seconds = self._units * kept + units, self._seconds * kept + seconds

    @property
    def seconds(self) -> float:
        return self._seconds / self._units


class Meter:
    def __init__(self, facts: EngineFacts) -> None:
        self._layout = facts.layout
        self._token_bytes = self._fixed_bytes = 0
        self._learn_sizes(facts.probe.computed, facts.probe_bytes)
        copy = 256 * max(self._token_bytes, 1024) / _FIRST_COPY_RATE
        self._save, self.load, self.assemble = (Pace(50_000, 256, copy) for _ in range(3))
        # Seconds for which a request holds a slot, and spends on its reply.
        self.service, self.reply = Pace(10, 0.1, 0.1), Pace(10, 0.1, 0.1)
        self.probe_seconds = facts.probe.compute_seconds / facts.probe.computed
        self._prefill: dict[int, Pace] = {}
        self._heard_costs: Sequence[float] = ()
        self._decode = Pace(512, 1, 4 * self.probe_seconds)
        self._links: dict[str, tuple[Pace, float]] = {}

    def _learn_sizes(self, tokens: int, size: int) -> None:
        if layout := self._layout:
            self._token_bytes = size // tokens if layout.opaque else layout.token_bytes
            self._fixed_bytes = 0 if layout.rewinds else max(0, size - tokens * self._token_bytes)

    def file_bytes(self, tokens: int) -> int:
        """An estimate for a slot file, with its tokens and cells."""
        return tokens * (self._token_bytes + 32) + self._fixed_bytes + 4096

    def saved(self, tokens: int, size: int, seconds: float) -> None:
        self._learn_sizes(tokens, size)
        self._save.add(self.rates.weight(tokens), seconds)

    def step(self, usage: Usage, *, computing: int) -> None:
        """`computing` prompts were sharing the engine, and each is timed for all of them."""
        if usage.computed:
            depth = usage.reused + usage.computed // 2
            estimate = Pace(4096, _ESTIMATE_TOKENS, _ESTIMATE_TOKENS * self.rates.compute(depth, depth + 1))
            pace = self._prefill.setdefault(band(depth), estimate)
            pace.add(usage.computed, usage.compute_seconds / max(1, computing))
        if usage.generated > 1:
            self._decode.add(usage.generated, usage.generate_seconds)

    @property
    def depth_costs(self) -> list[float]:
        """The prefill rates as multiples of the probe's, which is how they carry over to another machine."""
        return [seconds / self.probe_seconds for seconds in self.rates.prefill]

    def hear(self, depth_costs: Sequence[float]) -> None:
        """A peer's figures stand in for the depths at which we have not computed yet."""
        self._heard_costs = max(tuple(depth_costs), self._heard_costs, key=len)

    def transfer(self, peer: str, size: int, seconds: float, *, too_slow: bool) -> None:
        # A short transfer shows the latency, or a busy moment, not the rate.
        if seconds > 0.25 or size > 4 << 20 or too_slow:
            pace = self._fresh_links().get(peer) or Pace(64 << 20)
            pace.add(max(size, 64 << 10), seconds)
            self._links[peer] = pace, time.monotonic()

    def _fresh_links(self) -> dict[str, Pace]:
        oldest = time.monotonic() - _LINK_MEMORY_SECONDS
        return {peer: pace for peer, (pace, measured) in self._links.items() if measured > oldest}

    @property
    def rates(self) -> Rates:
        prefill, heard = list[float](), self._heard_costs
        for index in range(max([0, *self._prefill, len(heard) - 1]) + 1):
            like_peer = self.probe_seconds * heard[index] if index < len(heard) else 0
            estimate = max(like_peer, prefill[-1] if prefill else self.probe_seconds)
            prefill.append(self._prefill[index].seconds if index in self._prefill else estimate)
        return Rates(
            prefill=tuple(prefill),
            decode=self._decode.seconds,
            save=self._save.seconds,
            restore=self.load.seconds + self.assemble.seconds,
            token_bytes=self._token_bytes,
            fixed_bytes=self._fixed_bytes,
            links={peer: 1 / pace.seconds for peer, pace in self._fresh_links().items()},
        )
