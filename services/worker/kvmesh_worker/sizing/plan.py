"""From a model and a machine to slots, context and threads. No I/O."""

from dataclasses import dataclass

from kvmesh_worker.sizing.gguf_header import GgufHeader
from kvmesh_worker.sizing.machine import Machine

_MOST_SLOTS = 4
# Coding agents need this much, so slots go before the context falls below it.
_WANTED_CONTEXT = 65_536
_LONGEST_CONTEXT = 131_072
_SHORTEST_CONTEXT = 2_048
_CONTEXT_STEP = 256
_COMPUTE_BUFFERS = 1 << 30
# The rest of the spare memory is for staging and for other programs.
_KV_SHARE = 0.7
_GPU_KV_SHARE = 0.9
_ELEMENT_BYTES = {
    "f32": 4,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
    "f8_e4m3": 1,
}


@dataclass(frozen=True)
class Model:
    weight_bytes: int
    token_bytes: int
    trained_context: int


@dataclass(frozen=True)
class Plan:
    slots: int
    context: int
    threads: int
    kv_bytes: int
    # Memory that each worker may use for slot files.
    staging_bytes: int


def describe(header: GgufHeader, weight_bytes: int, key_type: str | None, value_type: str | None) -> Model:
    """Sliding windows and latent attention count as full attention, which errs towards less memory in use."""
    heads = header.number("attention.head_count")
    head_size = header.number("embedding_length") // heads if heads else 0
    kv_heads = header.value("attention.head_count_kv")
    if not isinstance(kv_heads, list):
        layers = header.number("block_count") // (header.number("full_attention_interval") or 1)
        kv_heads = [heads if kv_heads is None else kv_heads] * layers
    row = sum(
        (header.number(f"attention.{part}_length") or head_size) * _ELEMENT_BYTES.get(kv_type or "f16", 2)
        for part, kv_type in (("key", key_type), ("value", value_type))
    )
    return Model(weight_bytes, int(sum(kv_heads) * row), header.number("context_length") or _WANTED_CONTEXT)


def plan(
    model: Model, machine: Machine, *, workers: int, slots: int | None, context: int | None, threads: int | None
) -> Plan:
    """Values that are given are kept. `workers` engines share the machine."""
    memory, gpu_memory = machine.memory // workers, machine.gpu_memory // workers
    fixed = model.weight_bytes + _COMPUTE_BUFFERS
    spare = (gpu_memory - fixed) * _GPU_KV_SHARE if gpu_memory > fixed else (memory + gpu_memory - fixed) * _KV_SHARE
    tokens = max(0, int(spare / max(1, model.token_bytes)))
    slots = slots or max(1, min(_MOST_SLOTS, tokens // (context or min(model.trained_context, _WANTED_CONTEXT))))
    fitting = max(_SHORTEST_CONTEXT, tokens // slots // _CONTEXT_STEP * _CONTEXT_STEP)
    context = context or min(model.trained_context, _LONGEST_CONTEXT, fitting)
    kv_bytes = slots * context * model.token_bytes
    left = memory - max(0, fixed + kv_bytes - gpu_memory)
    return Plan(slots, context, threads or max(1, machine.cores // workers), kv_bytes, max(0, left // 3))
