"""The one cost model, in seconds, behind placement, slot choice, fetching and saving."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvmesh.v1 import worker_pb2

FIRST_BAND_TOKENS = 1024
# Until a link is measured it counts as fast, so that it gets tried.
UNMEASURED_LINK = 500e6
# What a second of an engine's time costs beside a second of the client's: computing keeps others waiting.
ENGINE_TIME_PRICE = 0.25


def band(depth: int) -> int:
    """Bands of context depth double in width; attention makes deeper tokens dearer."""
    return (depth // FIRST_BAND_TOKENS).bit_length()


@dataclass(frozen=True)
class Rates:
    """See `Rates` in worker.proto for the units."""

    prefill: tuple[float, ...]
    decode: float
    save: float
    restore: float
    token_bytes: int
    links: Mapping[str, float] = field(default_factory=dict)
    fixed_bytes: int = 0

    @classmethod
    def from_message(cls, rates: worker_pb2.Rates) -> Rates:
        speeds = tuple(rates.prefill), rates.decode, rates.save, rates.restore
        return cls(*speeds, rates.token_bytes, dict(rates.links), rates.fixed_bytes)

    def to_message(self) -> worker_pb2.Rates:
        return worker_pb2.Rates(**vars(self))

    def compute(self, start: int, end: int) -> float:
        """Seconds to compute the prompt tokens from position `start` up to `end`."""
        seconds = 0.0
        while start < end:
            index = band(start)
            stop = min(end, FIRST_BAND_TOKENS << index)
            seconds += (stop - start) * self.prefill[min(index, len(self.prefill) - 1)]
            start = stop
        return seconds

    def weight(self, tokens: int) -> float:
        """The size of the state after that many tokens, counted in tokens."""
        return tokens and tokens + self.fixed_bytes / max(self.token_bytes, 1024)

    def saving(self, tokens: int) -> float:
        return self.weight(tokens) * self.save

    def restoring(self, tokens: int) -> float:
        return self.weight(tokens) * self.restore

    def worth(self, start: int, end: int) -> float:
        """The most seconds worth spending to avoid computing those tokens.

        At the scale of milliseconds the rates are mostly noise, so reuse gets up to 50 ms of benefit of the doubt.
        """
        doubt = min(0.05, max(0, end - start - 4) * 0.005)
        return self.compute(start, end) * (1 + ENGINE_TIME_PRICE) + doubt

    def waits_for(self, seconds: float, start: int, end: int) -> bool:
        """Whether to wait that long for tokens that another request is computing.

        Computing them again would have to be clearly sooner, as it is on a GPU beside a CPU.
        """
        return seconds < 3 * self.worth(start, end)

    def fetch(self, peer: str, tokens: int) -> float:
        return (tokens * self.token_bytes + self.fixed_bytes) / self.links.get(peer, UNMEASURED_LINK)
