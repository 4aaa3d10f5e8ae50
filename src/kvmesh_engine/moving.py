"""Moves a module's arguments, results and cache between devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import Cache


def moved(value: Any, device: torch.device) -> Any:
    """The value with every tensor in it on the device."""
    if isinstance(value, Tensor):
        return value if value.device == device else value.contiguous().to(device)
    if isinstance(value, tuple | list):
        items = [moved(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict:
        return {name: moved(item, device) for name, item in value.items()}
    return value


@contextmanager
def visiting(cache: Cache, number: int, device: torch.device, home: torch.device) -> Iterator[None]:
    """Brings one layer's KV to the device and takes it home again. After an error the layer holds what it held."""
    layers = len(cache.layers)
    before = dict(vars(cache.layers[number])) if number < layers else {}

    def bring(to: torch.device) -> None:
        state = vars(cache.layers[number]) if number < len(cache.layers) else {}
        for name, value in state.items():
            if isinstance(value, Tensor):
                # A static cache counts its tokens in a tensor, in place.
                state[name] = moved(value, to) if name in ("keys", "values") else value.to(to, copy=True)
            elif isinstance(value, torch.device):
                state[name] = to

    try:
        bring(device)
        yield
        bring(home)
    except BaseException:
        del cache.layers[layers:]
        if number < layers:
            vars(cache.layers[number]).clear()
            vars(cache.layers[number]).update(before)
        raise
