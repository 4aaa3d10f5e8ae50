"""Where an engine's memory goes, on each device. No I/O."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from kvmesh_worker.sizing.model import Layer
from kvmesh_worker.sizing.settings import BLOCK_BYTES, HOST, Settings

# The engine rounds each cache up to this many tokens.
CONTEXT_STEP = 256
_CHECKPOINT_SPACING = 8192
# A prompt leaves one checkpoint a batch before its end and one at its end.
_PROMPT_CHECKPOINTS = 2
# Every save writes them all, and the store keeps older ones anyway.
_CHECKPOINT_BUDGET = 1 << 30
_FEWEST_CHECKPOINTS, _MOST_CHECKPOINTS = 3, 8
# Measured: the engine's bookkeeping for a cached token, and for a word of the vocabulary.
_CELL_BYTES = 48
_WORD_BYTES = 260
# In a slot file: a token's id, and its position and sequence in each cache.
_SAVED_TOKEN_BYTES, _SAVED_CELL_BYTES = 4, 12
# An allowance for the driver's context and kernels, on the card and again on the host.
_GPU_RUNTIME_BYTES = 400 << 20


@dataclass(frozen=True)
class Use:
    """Bytes on one device."""

    weights: int = 0
    kv: int = 0
    recurrent: int = 0
    compute: int = 0
    draft: int = 0
    projector: int = 0
    program: int = 0
    # The host takes these two only as contexts fill: it reserves attention masks, but touches them page by page.
    masks: int = 0
    checkpoints: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.recurrent + self.compute + self.draft + self.projector + self.program

    @property
    def peak(self) -> int:
        return self.total + self.masks + self.checkpoints


Footprint = Mapping[str, Use]


def _padded(tokens: int) -> int:
    return -(-tokens // CONTEXT_STEP) * CONTEXT_STEP


def _row_bytes(settings: Settings, layer: Layer) -> int:
    return (
        layer.key_width * BLOCK_BYTES[settings.key_type] + layer.value_width * BLOCK_BYTES[settings.value_type]
    ) // 32


def _rows_bytes(settings: Settings, *, windowed: bool) -> int:
    return sum(_row_bytes(settings, layer) for layer in settings.model.layers if layer.windowed == windowed)


def token_bytes(settings: Settings) -> int:
    """What one more token of context costs. Layers with a sliding window stop growing, so they do not count."""
    return _rows_bytes(settings, windowed=False) + settings.full_window * _rows_bytes(settings, windowed=True)


def _window_cells(settings: Settings, slots: int, context: int) -> int:
    """The tokens that a layer with a sliding window has room for, in all slots."""
    if settings.full_window:
        return slots * _padded(context)
    if settings.unified_kv:
        return _padded(min(slots * context, slots * settings.model.window + settings.micro_batch))
    return slots * _padded(min(context, settings.model.window + settings.micro_batch))


def checkpoint_bytes(settings: Settings, tokens: int) -> int:
    """The part of a conversation's state that cannot be cut by token."""
    window = _rows_bytes(settings, windowed=True)
    cells = min(tokens, settings.model.window) if window else 0
    return sum(layer.recurrent_bytes for layer in settings.model.layers) + cells * (window + _SAVED_CELL_BYTES)


def _checkpoints(settings: Settings, slots: int, tokens: int, count: int) -> int:
    """The bytes that a slot keeps of `count` checkpoints."""
    if settings.full_window and not any(layer.recurrent_bytes for layer in settings.model.layers):
        return 0
    most = own_checkpoints(settings, slots, tokens) if settings.checkpoints is None else settings.checkpoints
    return checkpoint_bytes(settings, tokens) * min(most, count)


def own_checkpoints(settings: Settings, slots: int, context: int) -> int:
    """How many checkpoints a worker lets the engine keep for each slot: what fits a budget, and at least 3."""
    fitting = _CHECKPOINT_BUDGET // max(1, slots * checkpoint_bytes(settings, context))
    return max(_FEWEST_CHECKPOINTS, min(_MOST_CHECKPOINTS, fitting))


def conversation_bytes(settings: Settings, tokens: int) -> int:
    """A conversation as the engine's RAM cache keeps it, with the checkpoints that it gathers."""
    checkpoints = _checkpoints(settings.without_worker(), 1, tokens, tokens // _CHECKPOINT_SPACING + 1)
    return tokens * _rows_bytes(settings, windowed=False) + checkpoint_bytes(settings, tokens) + checkpoints


def state_bytes(settings: Settings, tokens: int) -> int:
    """The slot file after one prompt of this length."""
    full, window = _rows_bytes(settings, windowed=False), _rows_bytes(settings, windowed=True)
    row = _SAVED_TOKEN_BYTES + (full + _SAVED_CELL_BYTES if full else 0)
    size = tokens * row + checkpoint_bytes(settings, tokens)
    if settings.build.saves_checkpoints:
        return size + _checkpoints(settings, 1, tokens, _PROMPT_CHECKPOINTS if tokens > settings.micro_batch else 1)
    beyond_window = min(tokens, _window_cells(settings, 1, tokens)) - min(tokens, settings.model.window)
    return size + (beyond_window * (window + _SAVED_CELL_BYTES) if window else 0)


def _homes(settings: Settings, gpu_layers: int) -> list[str]:
    """The device of each layer, and last of the output. The engine offloads from the end."""
    count = len(settings.layer_bytes)
    offloaded = min(count, gpu_layers) if settings.gpus else 0
    bounds = list(accumulate(settings.shares))[:-1]
    on_gpus = [settings.gpus[bisect_right(bounds, index / offloaded)].name for index in range(offloaded)]
    return [HOST] * (count - offloaded) + on_gpus


def footprint(settings: Settings, slots: int, context: int, gpu_layers: int) -> Footprint:
    model, batch, homes = settings.model, settings.micro_batch, _homes(settings, gpu_layers)
    main = settings.gpus[settings.main_gpu].name if settings.gpus else HOST
    uses = {name: Counter[str]() for name in (HOST, *(gpu.name for gpu in settings.gpus))}
    for name, size in (*settings.pinned_bytes.items(), *zip(homes, settings.layer_bytes, strict=True)):
        uses[name]["weights"] += size
    if homes[-1] != HOST and "output.weight" not in model.tensors:
        # Tied embeddings are needed on both sides.
        uses[homes[-1]]["weights"] += model.tensors.get("token_embd.weight", 0)

    cells, window_cells = slots * _padded(context), _window_cells(settings, slots, context)
    for layer, home in zip(model.layers, homes, strict=False):
        use = uses[HOST if home == HOST or not settings.kv_offload else main if settings.split_rows else home]
        use["kv"] += _row_bytes(settings, layer) * (window_cells if layer.windowed else cells)
        use["recurrent"] += layer.recurrent_bytes * slots

    widest = max(layer.key_width + layer.value_width for layer in model.layers)
    attended = (cells if settings.unified_kv else cells // slots) if widest else 0
    # Without flash attention, every head's scores exist at once.
    masks = batch * attended * (settings.build.mask_bytes if settings.flash_attention else 4 + 4 * model.heads)
    activations = 4 * batch * model.activations
    quantized = min(BLOCK_BYTES[settings.key_type], BLOCK_BYTES[settings.value_type]) < BLOCK_BYTES["f16"]
    for name in set(homes) - {HOST}:
        logits = 4 * model.vocabulary * (batch if settings.build.batch_logits else slots) * (name == homes[-1])
        # A GPU converts one layer's quantized rows back to f16 before it attends to them.
        uses[name]["compute"] = max(logits, activations + masks) + quantized * 2 * widest * attended
    runtimes = [gpu.name for gpu in settings.gpus if not gpu.unified]
    for name in runtimes:
        uses[name]["program"] = _GPU_RUNTIME_BYTES

    host = uses[HOST]
    host["compute"] = activations + 4 * model.vocabulary * slots
    host["masks"] = masks if HOST in homes or not settings.kv_offload else 4 * batch * attended
    gathered = context // _CHECKPOINT_SPACING + _PROMPT_CHECKPOINTS
    host["checkpoints"] = slots * _checkpoints(settings, slots, context, gathered)
    host["program"] = settings.build.program_bytes + _WORD_BYTES * model.vocabulary
    host["program"] += _CELL_BYTES * cells * bool(widest) + _GPU_RUNTIME_BYTES * bool(runtimes)
    if draft := settings.draft:
        rows = sum(2 * (layer.key_width + layer.value_width) for layer in draft.layers)
        uses[main]["draft"] = sum(draft.tensors.values()) + rows * cells + 4 * batch * draft.activations
    uses[main if settings.projector_offload else HOST]["projector"] = settings.projector_bytes
    return {name: Use(**use) for name, use in uses.items()}


def host_peak(settings: Settings, uses: Footprint) -> int:
    """With what the GPU takes from unified memory."""
    return uses[HOST].peak + sum(uses[gpu.name].peak for gpu in settings.gpus if gpu.unified)
