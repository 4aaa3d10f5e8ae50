"""Matrix products, by the fastest of torch's kernels for the type and the number of tokens."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

# Below this many tokens, widening the weights costs more than it saves.
_WIDEN_FROM = 6
_WIDENED_ELEMENTS = 1 << 19
_kept = threading.local()


@cache
def is_native(dtype: torch.dtype) -> bool:
    """Whether oneDNN has kernels for the type on this CPU.

    Torch offers them only as a private operation, which some builds lack and any release may change, so it is tried.
    """
    x, weight = (torch.arange(rows * 8).view(rows, 8).remainder(3).to(dtype) for rows in (2, 4))
    try:
        return torch.equal(_onednn(x, weight, weight[:, 1].clone()), functional.linear(x, weight, weight[:, 1]))
    except AttributeError, RuntimeError, TypeError:
        return False


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return product


def limit_kernel_caches() -> None:
    """Before the first product. Each new batch size compiles megabytes of kernels, and 1024 would be kept."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "24")


@contextmanager
def own_choice_of_kernels() -> Iterator[None]:
    """Left to itself, torch takes oneDNN for one bfloat16 token and not for float32: both are the slower choice."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


def _widening_buffer(rows: int, columns: int) -> Tensor:
    """One for each thread: a new one for every product would fragment the heap beyond the memory budget."""
    if len(getattr(_kept, "buffer", ())) < rows * columns:
        with torch.inference_mode(False):
            _kept.buffer = torch.empty(max(_WIDENED_ELEMENTS, rows * columns), dtype=torch.float32)
    buffer: Tensor = _kept.buffer
    return buffer[: rows * columns].view(rows, columns)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    tokens, narrow = x.shape[0], x.dtype != torch.float32
    if not x.is_cpu or (narrow and tokens == 1):
        return functional.linear(x, weight, bias)
    if is_native(x.dtype):
        return _onednn(x, weight, bias)
    if not narrow or tokens < _WIDEN_FROM:
        return functional.linear(x, weight, bias)
    # Torch's own kernel for a type that the CPU lacks takes one token at a time.
    wide, rows = x.float(), max(1, _WIDENED_ELEMENTS // weight.shape[1])
    buffer = _widening_buffer(rows, weight.shape[1])
    product = torch.cat([linear(wide, buffer[: len(part)].copy_(part)) for part in torch.split(weight, rows)], 1)
    return (product if bias is None else product.add_(bias)).to(x.dtype)
