"""What the user's engine flags mean for memory."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvmesh.errors import SetupError
from kvmesh_worker.llama import flags
from kvmesh_worker.sizing.machine import Gpu, Machine
from kvmesh_worker.sizing.model import Model

HOST = "host"
# The bytes of 32 elements.
BLOCK_BYTES = {
    "f32": 128,
    "f16": 64,
    "bf16": 64,
    "q8_0": 34,
    "f8_e4m3": 32,
    "q5_1": 24,
    "q5_0": 22,
    "q4_1": 20,
    "q4_0": 18,
    "iq4_nl": 18,
}
# What llama-server keeps for each slot unless it is told otherwise.
_ENGINE_CHECKPOINTS = 32
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_DENSE = r"\.ffn_(up|down|gate)\."


@dataclass(frozen=True)
class Build:
    """What differs between releases of llama-server."""

    # Resident after a first prompt, besides what the model needs.
    program_bytes: int
    # For each pair of a batch's token and a cached one.
    mask_bytes: int
    # It reserves logits for a whole batch.
    batch_logits: bool
    # Its slot files hold one window and the slot's checkpoints, instead of the window's whole cache.
    saves_checkpoints: bool


# b9222 needs more in every respect, so it stands in for a release that we have not asked.
OLDER_BUILD = Build(44 << 20, 6, batch_logits=True, saves_checkpoints=False)
NEWER_BUILD = Build(24 << 20, 2, batch_logits=False, saves_checkpoints=True)


@dataclass(frozen=True)
class Settings:
    model: Model
    key_type: str
    value_type: str
    types_given: bool
    micro_batch: int
    flash_attention: bool
    full_window: bool
    unified_kv: bool
    # For each slot. None leaves it to the worker, which has a bound of its own.
    checkpoints: int | None
    # Those that the engine will use, with the main one's index and each one's share of the layers.
    gpus: tuple[Gpu, ...]
    main_gpu: int
    shares: tuple[float, ...]
    split_rows: bool
    # None leaves it to the engine, which offloads what fits.
    gpu_layers: int | None
    kv_offload: bool
    # The weights that go where their layer goes, with the output as the last layer, and those fixed to a device.
    layer_bytes: tuple[int, ...]
    pinned_bytes: Mapping[str, int]
    # The flags keep weights or KV off the GPUs.
    host_resident: bool
    draft: Model | None
    projector_bytes: int
    projector_offload: bool
    build: Build = OLDER_BUILD

    def without_worker(self) -> Settings:
        return replace(self, checkpoints=_ENGINE_CHECKPOINTS) if self.checkpoints is None else self


def check_kv_type(name: str) -> str:
    if name not in BLOCK_BYTES:
        raise SetupError(f"unknown KV type {name!r}: choose from {', '.join(BLOCK_BYTES)}")
    return name


def interpret(
    model: Model, user: flags.UserFlags, machine: Machine, draft: Model | None = None, projector_bytes: int = 0
) -> Settings:
    key_type, value_type = user.value(flags.KEY_TYPE), user.value(flags.VALUE_TYPE)
    gpus, main_gpu = _gpus(user, machine)
    layers = None if user.value(flags.GPU_LAYERS) in ("auto", "all") else user.number(flags.GPU_LAYERS)
    if user.value(flags.GPU_LAYERS) == "all" or (layers or 0) < -1:
        layers = len(model.layers) + 1
    elif layers == -1:
        layers = None
    overrides = _overrides(user, len(model.layers))
    kv_offload = user.switch(flags.KV_OFFLOAD, flags.NO_KV_OFFLOAD, default=True)
    checkpoints = user.number(flags.CHECKPOINTS)
    layer_bytes, pinned_bytes = _weights(model, overrides, gpus)
    return Settings(
        model=model,
        key_type=check_kv_type(key_type or "f16"),
        value_type=check_kv_type(value_type or "f16"),
        types_given=bool(key_type or value_type),
        micro_batch=max(1, min(user.number(flags.MICRO_BATCH) or 512, user.number(flags.BATCH) or 2048)),
        flash_attention=user.value(flags.FLASH_ATTENTION) not in ("off", "disabled", "false", "0"),
        full_window=user.switch(flags.FULL_WINDOW),
        unified_kv=user.switch(flags.UNIFIED_KV, flags.SPLIT_KV),
        checkpoints=checkpoints and max(0, checkpoints),
        gpus=gpus,
        main_gpu=main_gpu,
        shares=_shares(user, gpus),
        split_rows=user.value(flags.SPLIT_MODE) == "row",
        gpu_layers=layers,
        kv_offload=kv_offload,
        layer_bytes=layer_bytes,
        pinned_bytes=pinned_bytes,
        host_resident=not kv_offload
        or any(target.upper().startswith("CPU") for _, target in overrides)
        or (layers is not None and layers <= len(model.layers)),
        draft=draft,
        projector_bytes=projector_bytes,
        projector_offload=user.switch(flags.PROJECTOR_OFFLOAD, flags.NO_PROJECTOR_OFFLOAD, default=True),
    )


def _gpus(user: flags.UserFlags, machine: Machine) -> tuple[tuple[Gpu, ...], int]:
    gpus = machine.gpus
    if names := user.value(flags.DEVICES):
        # Another back end, such as Vulkan, has another name for the same card.
        numbered = {str(number): gpu for number, gpu in enumerate(gpus)}
        gpus = tuple(numbered[number] for number in re.findall(r"[A-Za-z](\d+)(?:,|$)", names) if number in numbered)
    main = user.number(flags.MAIN_GPU) or 0
    if gpus and main >= len(gpus):
        raise SetupError(f"--main-gpu {main} names none of the {len(gpus)} GPUs in use")
    if user.value(flags.SPLIT_MODE) == "none":
        return (gpus[main : main + 1] if main >= 0 else ()), 0
    return gpus, max(0, main)


def _shares(user: flags.UserFlags, gpus: tuple[Gpu, ...]) -> tuple[float, ...]:
    text = user.value(flags.TENSOR_SPLIT) or "0"
    if not re.fullmatch(r"\d*\.?\d+([,/]\d*\.?\d+)*", text):
        raise SetupError(f"the engine flag --tensor-split needs numbers such as 3,1, not {text!r}")
    given = [*map(float, re.split("[,/]", text)), *[0.0] * len(gpus)][: len(gpus)]
    parts = given if any(given) else [max(1.0, gpu.free) for gpu in gpus]
    return tuple(part / sum(parts) for part in parts)


def _overrides(user: flags.UserFlags, layers: int) -> list[tuple[re.Pattern[str], str]]:
    """Patterns of tensor names, each with the buffer type that it asks for."""
    entries = [entry for use in user.occurrences(flags.OVERRIDE_TENSOR) for word in use for entry in word.split(",")]
    if user.switch(flags.CPU_EXPERTS):
        entries.append(f"{_EXPERTS}=CPU")
    for option, tensors in ((flags.CPU_EXPERT_LAYERS, _EXPERTS), (flags.CPU_DENSE_LAYERS, _DENSE)):
        if user.value(option) and (count := min(layers, user.number(option) or 0)) > 0:
            entries.append(rf"blk\.({'|'.join(map(str, range(count)))}){tensors}=CPU")
    try:
        return [(re.compile(pattern), target) for pattern, _, target in (e.partition("=") for e in entries if e)]
    except re.error as error:
        raise SetupError(f"--override-tensor has a bad pattern, {error.pattern!r}: {error.msg}") from None


def _weights(
    model: Model, overrides: list[tuple[re.Pattern[str], str]], gpus: tuple[Gpu, ...]
) -> tuple[tuple[int, ...], dict[str, int]]:
    layers, pinned = [0] * (len(model.layers) + 1), Counter[str]()
    for name, size in model.tensors.items():
        target = next((target for pattern, target in overrides if pattern.search(name)), "")
        if target.upper().startswith("CPU") or "token_embd.weight" in name:
            pinned[HOST] += size
        elif any(gpu.name == target for gpu in gpus):
            pinned[target] += size
        else:
            block = re.match(r"blk\.(\d+)\.", name)
            layers[min(int(block[1]), len(model.layers)) if block else -1] += size
    return tuple(layers), dict(pinned)
