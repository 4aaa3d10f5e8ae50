"""What a model keeps for each token and each conversation, from its GGUF metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvmesh.errors import SetupError
from kvmesh_worker.sizing.gguf_header import GgufHeader, read_header, shard_paths

# One layer in this many has full attention: the last of each run, or the first where the number is negative.
# The engine knows these by architecture, so most files do not state them.
_WINDOW_PERIODS = {
    "afmoe": 4,
    "cohere2": 4,
    "cohere2moe": -4,
    "exaone-moe": 4,
    "exaone4": 4,
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gpt-oss": 2,
    "laguna": -4,
    "llama4": 4,
    "mellum": 4,
    "olmo2": 4,
    "plamo3": 8,
    "smallthinker": -4,
}
_DEFAULT_WINDOWS = {"gemma2": 4096, "llama4": 8192}
_UNSTATED_CONTEXT = 65_536
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Layer:
    # The elements that one token adds.
    key_width: int = 0
    value_width: int = 0
    windowed: bool = False
    # For each conversation, whatever its length.
    recurrent_bytes: int = 0


@dataclass(frozen=True)
class Model:
    layers: tuple[Layer, ...]
    tensors: Mapping[str, int]
    trained_context: int
    window: int
    heads: int
    vocabulary: int
    # The floats that one token needs at once on its way through a layer.
    activations: int
    # Quantized rows come in blocks of 32 elements, which must not straddle heads.
    quantizable: bool

    @property
    def kind(self) -> str:
        attending = [layer for layer in self.layers if layer.key_width]
        if any(layer.recurrent_bytes for layer in self.layers):
            return "hybrid" if attending else "recurrent"
        if any(layer.windowed for layer in attending):
            return "sliding window"
        return "attention" if all(layer.value_width for layer in attending) else "latent attention"


def read_model(path: Path) -> Model:
    headers = [read_header(shard) for shard in shard_paths(path)]
    tensors = {name: size for header in headers for name, size in header.tensors.items()}
    try:
        return describe(GgufHeader(headers[0].metadata, tensors))
    except (TypeError, ValueError) as error:
        raise SetupError(f"{path} does not describe a language model: {error}") from error


def describe(header: GgufHeader) -> Model:
    number, count = header.number, header.number("block_count")
    if not 0 < count <= _MOST_LAYERS:
        raise ValueError(f"its block_count is {count or 'missing'}")
    architecture = header.metadata.get("general.architecture", "")
    stated_window = header.value("attention.sliding_window")
    window = _DEFAULT_WINDOWS.get(architecture, 0) if stated_window is None else number("attention.sliding_window")
    windowed = _windowed_layers(header, count) if window else [False] * count
    kv_heads = header.value("attention.head_count_kv")
    heads = _each_layer(header.value("attention.head_count") if kv_heads is None else kv_heads, count)
    recurrent = _recurrent_layers(header, heads)
    # The last layers may read earlier layers' rows, or serve only speculative decoding.
    borrowing = number("attention.shared_kv_layers") + number("nextn_predict_layers")

    def layer(index: int) -> Layer:
        if index >= count - borrowing:
            return Layer()
        state = _recurrent_bytes(header) if recurrent[index] else 0
        # Falcon-H1 alone runs attention and recurrence side by side.
        if state and architecture != "falcon-h1":
            return Layer(recurrent_bytes=state)
        key, value = _head_sizes(header, windowed[index])
        return Layer(heads[index] * key, heads[index] * value, windowed[index], state)

    experts = number("expert_feed_forward_length") * number("expert_used_count")
    widest = max(number("feed_forward_length"), experts, number("ssm.inner_size"))
    return Model(
        layers=tuple(map(layer, range(count))),
        tensors=header.tensors,
        trained_context=number("context_length") or _UNSTATED_CONTEXT,
        window=window,
        heads=number("attention.head_count"),
        vocabulary=len(header.metadata.get("tokenizer.ggml.tokens", ())) or number("vocab_size"),
        activations=3 * widest + 5 * number("embedding_length"),
        quantizable=all(size % 32 == 0 for size in _head_sizes(header, False)),
    )


def _each_layer(value: Any, count: int) -> list[int]:
    return [*map(int, value), *[0] * count][:count] if isinstance(value, list) else [int(value or 0)] * count


def _head_sizes(header: GgufHeader, windowed: bool) -> tuple[int, int]:
    number, heads = header.number, header.number("attention.head_count")
    key, value = (
        (number(f"attention.{part}_length_swa") if windowed else 0)
        or number(f"attention.{part}_length")
        or (number("embedding_length") // heads if heads else 0)
        for part in ("key", "value")
    )
    # Latent attention reads its values out of the key rows.
    return key, 0 if number("attention.key_length_mla") else value


def _windowed_layers(header: GgufHeader, count: int) -> list[bool]:
    """The engine gives a full cache to an architecture for which it has no pattern, whatever window the file states."""
    pattern = header.value("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        return [bool(flag) for flag in _each_layer(pattern, count)]
    known = _WINDOW_PERIODS.get(header.metadata.get("general.architecture", ""), 1)
    period = pattern or abs(known)
    return [index % period != (0 if known < 0 else period - 1) for index in range(count)]


def _recurrent_layers(header: GgufHeader, heads: list[int]) -> list[bool]:
    count, architecture = len(heads), header.metadata.get("general.architecture", "")
    if stated := header.value("attention.recurrent_layers"):
        return [bool(flag) for flag in _each_layer(stated, count)]
    if not isinstance(header.value("attention.head_count_kv"), list):
        interval = header.number("full_attention_interval")
        if interval:
            return [(index + 1) % interval != 0 for index in range(count)]
        if architecture == "falcon-h1" or header.number("wkv.head_size"):
            return [True] * count
    # Nemotron-H also has layers that are only a feed-forward network.
    dense = _each_layer(header.value("feed_forward_length") if architecture.startswith("nemotron_h") else 0, count)
    return [not (attending or feeding) for attending, feeding in zip(heads, dense, strict=True)]


def _recurrent_bytes(header: GgufHeader) -> int:
    """One layer's state, which is always f32."""
    number, width = header.number, header.number("embedding_length")
    taps = max(0, number("ssm.conv_kernel") - 1)
    if head := number("wkv.head_size"):
        return 4 * width * ((number("token_shift_count") or 2) + head)
    if cached := number("shortconv.l_cache"):
        return 4 * width * (cached - 1)
    if head := number("kda.head_dim"):
        return 4 * number("attention.head_count") * head * (3 * (taps or 3) + head)
    inner, state = number("ssm.inner_size"), number("ssm.state_size")
    return 4 * (taps * (inner + 2 * number("ssm.group_count") * state) + state * inner)
