"""A llama-architecture model as its config.json describes it: its sizes, its RoPE and the tensors it must have."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

from kvmesh.errors import SetupError
from kvmesh_cli.provision import checkpoint

Size = Annotated[int, msgspec.Meta(gt=0)]
Factor = Annotated[float, msgspec.Meta(gt=0)]

# Mistral differs from Llama only by its sliding window, which most of its models do not use.
_CLASSES = {"llama": "llamaforcausallm", "mistral": "mistralforcausallm"}


@dataclass(frozen=True)
class Tensor:
    source: str
    target: str
    shape: tuple[int, ...]
    rotated: bool = False
    """Whether RoPE is applied to its output, as it is to queries and keys."""


class _Identity(msgspec.Struct):
    model_type: str = "unknown"
    architectures: list[str] | None = None
    quantization_config: object = None


class Rope(msgspec.Struct, frozen=True):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: Factor | None = None
    partial_rotary_factor: float = 1.0
    factor: Factor | None = None
    low_freq_factor: Factor = 1.0
    high_freq_factor: Factor = 4.0
    original_max_position_embeddings: Size = 8192

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"


class Llama(msgspec.Struct, frozen=True):
    """The fields have the names and defaults that transformers gives them."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = 4096  # only Mistral reads it
    partial_rotary_factor: float = 1.0
    rope_theta: Factor = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None  # replaces the two above from transformers 5

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def rope_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    def tensors(self) -> list[Tensor]:
        width, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_width, self.kv_heads * self.head_width
        layer = [
            ("input_layernorm", "attn_norm", (width,), False),
            ("self_attn.q_proj", "attn_q", (queries, width), self.attention_bias),
            ("self_attn.k_proj", "attn_k", (keys, width), self.attention_bias),
            ("self_attn.v_proj", "attn_v", (keys, width), self.attention_bias),
            ("self_attn.o_proj", "attn_output", (width, queries), self.attention_bias),
            ("post_attention_layernorm", "ffn_norm", (width,), False),
            ("mlp.gate_proj", "ffn_gate", (inner, width), self.mlp_bias),
            ("mlp.up_proj", "ffn_up", (inner, width), self.mlp_bias),
            ("mlp.down_proj", "ffn_down", (width, inner), self.mlp_bias),
        ]
        tensors = [Tensor("model.embed_tokens.weight", "token_embd.weight", (self.vocab_size, width))]
        for index in range(self.num_hidden_layers):
            for module, name, shape, biased in layer:
                source, target = f"model.layers.{index}.{module}", f"blk.{index}.{name}"
                rotated = name in ("attn_q", "attn_k")
                tensors.append(Tensor(f"{source}.weight", f"{target}.weight", shape, rotated))
                if biased:
                    tensors.append(Tensor(f"{source}.bias", f"{target}.bias", shape[:1], rotated))
        tensors.append(Tensor("model.norm.weight", "output_norm.weight", (width,)))
        if not self.tie_word_embeddings:  # without this tensor, the engine uses the embeddings
            tensors.append(Tensor("lm_head.weight", "output.weight", (self.vocab_size, width)))
        return tensors

    def rope_divisors(self) -> NDArray[np.float32] | None:
        """Llama 3's scaling, which the engine takes as a divisor for each frequency: slow ones are slowed further."""
        rope = self.rope
        if rope.kind != "llama3" or rope.factor is None:
            return None
        frequencies = self.rope_base ** (-np.arange(0, self.head_width, 2) / self.head_width)
        turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
        speeds = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
        return np.asarray(1 / speeds, np.float32)

    def add_to(self, file: gguf.GGUFWriter) -> None:
        file.add_vocab_size(self.vocab_size)
        file.add_context_length(self.max_position_embeddings)
        file.add_embedding_length(self.hidden_size)
        file.add_feed_forward_length(self.intermediate_size)
        file.add_block_count(self.num_hidden_layers)
        file.add_head_count(self.num_attention_heads)
        file.add_head_count_kv(self.kv_heads)
        file.add_key_length(self.head_width)
        file.add_value_length(self.head_width)
        file.add_layer_norm_rms_eps(self.rms_norm_eps)
        file.add_rope_dimension_count(self.head_width)
        file.add_rope_freq_base(self.rope_base)
        if self.rope.kind == "linear" and self.rope.factor is not None:
            file.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            file.add_rope_scaling_factor(self.rope.factor)


def read(folder: Path) -> Llama:
    """Refuses any model that the engine's llama architecture would compute differently."""
    identity = checkpoint.read_json(folder / checkpoint.CONFIG, _Identity)
    classes = identity.architectures or []
    if identity.model_type not in _CLASSES or any(name.lower() != _CLASSES[identity.model_type] for name in classes):
        raise SetupError(f"its architecture is {', '.join(classes) or identity.model_type}, and only llama converts")
    if identity.quantization_config:
        raise SetupError("its weights are already quantized")
    model = checkpoint.read_json(folder / checkpoint.CONFIG, Llama)
    if model.hidden_act not in ("silu", "swish"):
        raise SetupError(f"its activation is {model.hidden_act}, not silu")
    if model.model_type == "mistral" and model.sliding_window and model.sliding_window < model.max_position_embeddings:
        raise SetupError("it uses sliding-window attention")
    if model.rope.kind not in ("default", "linear", "llama3"):
        raise SetupError(f"its RoPE scaling is {model.rope.kind}, and only linear and llama3 convert")
    if model.rope.kind != "default" and model.rope.factor is None:
        raise SetupError(f"its {model.rope.kind} RoPE scaling has no factor")
    if model.partial_rotary_factor != 1 or model.rope.partial_rotary_factor != 1 or model.head_width % 2:
        raise SetupError("its RoPE covers only part of each head")
    return model
