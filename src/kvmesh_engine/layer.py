"""A decoder layer as a function of its weights.

Transformers' own layer would need its parameters swapped for each token, and spends more time in Python.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvmesh_engine.architecture import Architecture
from kvmesh_engine.blocks import Weights
from kvmesh_engine.kv import KvCache
from kvmesh_engine.linear import is_native, linear


@dataclass(frozen=True)
class Batch:
    """Consecutive tokens: the position of the first, their states, and their rotations."""

    start: int
    hidden: Tensor
    cos: Tensor
    sin: Tensor

    def to(self, device: torch.device) -> Batch:
        if self.hidden.device == device:
            return self
        return Batch(self.start, self.hidden.to(device), self.cos.to(device), self.sin.to(device))


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    # The weight comes after rounding, as in transformers.
    return torch.rms_norm(x, weight.shape, None, epsilon).mul_(weight)


def _project(x: Tensor, weights: Weights, name: str) -> Tensor:
    return linear(x, weights[name + ".weight"], weights.get(name + ".bias"))


def _rotated(x: Tensor, model: Architecture, weights: Weights, name: str, cos: Tensor, sin: Tensor) -> Tensor:
    heads = _project(x, weights, name + "_proj").view(x.shape[0], -1, model.head_size)
    if (norm := weights.get(name + "_norm.weight")) is not None:
        heads = rms_norm(heads, norm, model.epsilon)
    return heads.roll(model.head_size // 2, -1).mul_(sin).add_(heads * cos)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    """The queries belong to the last of the keys."""
    if queries.is_cpu and queries.dtype != torch.float32 and not is_native(queries.dtype):
        return _attend(queries.float(), keys.float(), values.float(), window).to(queries.dtype)
    count, (seen, kv_heads, head_size) = queries.shape[0], keys.shape
    keys, values = keys[None].transpose(1, 2), values[None].transpose(1, 2)
    if count == 1:
        # The heads that share a key become a batch of queries, so that it is read once.
        grouped = queries.view(1, kv_heads, -1, head_size)
        return functional.scaled_dot_product_attention(grouped, keys, values).reshape(1, -1)
    mask = None
    if seen > count or (window and seen > window):
        mask = torch.ones(count, seen, dtype=torch.bool, device=queries.device).tril_(seen - count)
        if window:
            mask.triu_(seen - count - window + 1)
    mixed = functional.scaled_dot_product_attention(
        queries[None].transpose(1, 2), keys, values, mask, is_causal=mask is None, enable_gqa=True
    )
    return mixed.transpose(1, 2).reshape(count, -1)


def run_layer(model: Architecture, number: int, weights: Weights, batch: Batch, kv: KvCache, outputs: int) -> Batch:
    """Writes the batch's KV, and returns the states of its last `outputs` tokens. It leaves the batch as it was."""
    hidden, cos, sin, window = batch.hidden, batch.cos, batch.sin, model.windows[number]
    count = hidden.shape[0]
    skipped = count - outputs
    x = rms_norm(hidden, weights["input_layernorm.weight"], model.epsilon)
    keys = _rotated(x, model, weights, "self_attn.k", cos, sin)
    values = _project(x, weights, "self_attn.v_proj").view(keys.shape)
    first = max(0, batch.start + skipped - window + 1) if window else 0
    keys, values = kv.extend(number, batch.start, keys, values, first)
    if skipped:
        hidden, x, cos, sin = hidden[skipped:], x[skipped:], cos[skipped:], sin[skipped:]
    if outputs:
        mixed = _attend(_rotated(x, model, weights, "self_attn.q", cos, sin), keys, values, window)
        hidden = _project(mixed, weights, "self_attn.o_proj").add_(hidden)
        x = rms_norm(hidden, weights["post_attention_layernorm.weight"], model.epsilon)
        x = functional.silu(_project(x, weights, "mlp.gate_proj"), True).mul_(_project(x, weights, "mlp.up_proj"))
        hidden = _project(x, weights, "mlp.down_proj").add_(hidden)
    return Batch(batch.start + skipped, hidden, cos, sin)
