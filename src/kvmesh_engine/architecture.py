"""What a Llama-family folder's config.json says, as transformers reads it."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvmesh.errors import SetupError
from kvmesh_engine.families import family_of

DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    windows: tuple[int | None, ...]
    """For each layer, how many tokens it attends to."""
    frequencies: tuple[float, ...]
    rope_scale: float
    biased: tuple[str, ...]
    tied: bool

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        matrices: dict[str, tuple[int, ...]] = {
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "mlp.gate_proj": (self.feed_forward, self.width),
            "mlp.up_proj": (self.feed_forward, self.width),
            "mlp.down_proj": (self.width, self.feed_forward),
        }
        norms = {"input_layernorm": self.width, "post_attention_layernorm": self.width}
        if self.family == "qwen3":
            norms |= {"self_attn.q_norm": self.head_size, "self_attn.k_norm": self.head_size}
        biases = {f"{name}.bias": shape[:1] for name, shape in matrices.items() if name.startswith(self.biased)}
        weights = matrices | {name: (size,) for name, size in norms.items()}
        return {f"{name}.weight": shape for name, shape in weights.items()} | biases


def read_architecture(folder: Path, context: int | None) -> tuple[Architecture, int]:
    """Also returns the context, on which some kinds of RoPE depend."""
    try:
        return _read(PreTrainedConfig.get_config_dict(folder)[0], context)
    except SetupError as error:
        raise SetupError(f"cannot run {folder}: {error}") from None
    except Exception as error:  # transformers has no common base for what it finds wrong
        raise SetupError(f"cannot read {folder / 'config.json'}: {error!r}") from error


def _read(given: dict[str, object], context: int | None) -> tuple[Architecture, int]:
    family = family_of(given)
    config = CONFIG_MAPPING[family].from_dict(given)
    if config.hidden_act != "silu":
        raise SetupError(f"its activation is {config.hidden_act}, and this engine has only silu")
    settings = config.to_dict()
    if not settings.get("is_causal", True):
        raise SetupError("its attention is not causal")
    context = context or min(DEFAULT_CONTEXT, config.max_position_embeddings)
    head_size = settings.get("head_dim") or config.hidden_size // config.num_attention_heads
    rope = settings["rope_parameters"]
    if rope["rope_type"] == "default":
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    elif rope["rope_type"] in ROPE_INIT_FUNCTIONS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=context)
    else:
        raise SetupError(f"its RoPE is of the unknown type {rope['rope_type']!r}")
    if 2 * len(frequencies) != head_size:
        raise SetupError("it rotates only a part of each head")
    layers = config.num_hidden_layers
    sliding = [family == "mistral"] * layers
    biased = [part for part, setting in (("self_attn", "attention_bias"), ("mlp", "mlp_bias")) if settings.get(setting)]
    # A Mistral that has these is a Ministral, whose layers alternate.
    if family != "llama" and (kinds := settings.get("layer_types")):
        sliding = [kind == "sliding_attention" for kind in kinds]
    if family == "qwen2":
        biased = ["self_attn.q", "self_attn.k", "self_attn.v"]
    architecture = Architecture(
        family=family,
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        feed_forward=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        epsilon=config.rms_norm_eps,
        windows=tuple(config.sliding_window if slides else None for slides in sliding),
        frequencies=tuple(frequencies.tolist()),
        rope_scale=float(scale),
        biased=tuple(biased),
        tied=config.tie_word_embeddings,
    )
    return architecture, context
