"""What the layers have done, in bounded memory."""

from collections import deque
from dataclasses import dataclass, field

RECENT_LAYERS = 512


@dataclass
class Statistics:
    layers_routed: int = 0
    total_time_ms: float = 0
    layer_times: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_LAYERS))
    errors_caught: int = 0
    retries: int = 0
    fallbacks: int = 0

    def record(self, milliseconds: float) -> None:
        self.layers_routed += 1
        self.total_time_ms += milliseconds
        self.layer_times.append(milliseconds)

    def reset(self) -> None:
        vars(self).update(vars(Statistics()))

    def report(self) -> dict[str, object]:
        recent = [round(time, 3) for time in self.layer_times]
        return vars(self) | {
            "layer_times": recent,
            "layer_times_avg_ms": self.total_time_ms / max(1, self.layers_routed),
            "layer_times_p95_ms": sorted(recent)[len(recent) * 95 // 100] if recent else 0,
        }
