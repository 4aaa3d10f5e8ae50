"""Picks a token: temperature first, then top-k, top-p and min-p, in the order that transformers applies them."""

from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.typing import NDArray

# Sorting the whole vocabulary can take as long as a small model's layers.
_LIKELY_ENOUGH = 512


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int | None = None


def _best(scores: NDArray[np.floating], count: int) -> NDArray[np.intp]:
    """The indices of the `count` highest, highest first."""
    chosen = np.argpartition(scores, -count)[-count:] if count < len(scores) else np.arange(len(scores))
    order: NDArray[np.intp] = np.argsort(-scores[chosen], kind="stable")
    return chosen[order]


def sample(logits: NDArray[np.float32], settings: Sampling, random: Random) -> int:
    likeliest = int(logits.argmax())
    if not np.isfinite(logits[likeliest]):
        raise ValueError("the logits are not finite; float16 may be too narrow for this model")
    if not settings.temperature:
        return likeliest
    tokens = _best(logits, settings.top_k) if settings.top_k else np.arange(len(logits))
    odds = np.exp((logits[tokens] - logits[likeliest]).astype(np.float64) / settings.temperature)
    if settings.top_p < 1:
        mass = settings.top_p * odds.sum()
        order = _best(odds, _LIKELY_ENOUGH)
        if odds[order].sum() < mass:
            order = _best(odds, len(odds))
        order = order[: np.searchsorted(odds[order].cumsum(), mass) + 1]
        tokens, odds = tokens[order], odds[order]
    total = np.where(odds >= settings.min_p, odds, 0).cumsum()
    return int(tokens[np.searchsorted(total, (1 - random.random()) * total[-1])])
