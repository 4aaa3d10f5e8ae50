"""Random-weight Hugging Face folders of the Llama family, with a tokenizer and a chat template. They need no torch.

As in `tiny_models`, replies are letters and spaces, and depend on the whole context.
`python tests/tiny_safetensors.py ARCHITECTURE` prints the path of one.
"""

import hashlib
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tiny_models
from tiny_models import CHAT_TEMPLATE, CONTROL_TOKENS, byte_symbols, merges

WIDTH = 64
LAYERS = 4
HEADS = 4
KV_HEADS = 2
FEED_FORWARD = 128
CONTEXT = 8192
WINDOW = 24

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# What each adds to config.json. Mistral's is also sharded, and Qwen2's is stored in float16.
KINDS = {
    "llama": {"rope_scaling": LLAMA3_ROPE},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2, "torch_dtype": "float16"},
    # Its head is its embedding, so it alone may reply with any token.
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
}


def tiny_safetensors(architecture: str = "llama", seed: int = 0) -> Path:
    """The model's folder, written on first use. Each seed gives other weights."""
    recipe = hashlib.sha256(Path(__file__).read_bytes() + Path(tiny_models.__file__).read_bytes()).hexdigest()[:12]
    folder = user_cache_path("kvmesh") / "test-models" / recipe / f"tiny-{architecture}-{seed}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch) / folder.name
            draft.mkdir()
            _write(draft, architecture, seed)
            with suppress(OSError):  # another process was first
                draft.rename(folder)
    return folder


def _write_tokenizer(folder):
    """Returns the tokens, by id."""
    symbols = byte_symbols()
    pairs = merges(symbols[32])[:700]
    tokens = list(dict.fromkeys([*CONTROL_TOKENS, *symbols, *(a + b for a, b in pairs)]))
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokens


def _write(folder, architecture, seed):
    tokens = _write_tokenizer(folder)
    config = {
        "architectures": [f"{architecture.capitalize()}ForCausalLM"],
        "model_type": architecture,
        "vocab_size": len(tokens),
        "hidden_size": WIDTH,
        "intermediate_size": FEED_FORWARD,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "bos_token_id": 0,
        "eos_token_id": CONTROL_TOKENS.index("<|im_end|>"),
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    } | KINDS[architecture]
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: array.astype(config["torch_dtype"]) for name, array in _weights(config, tokens, seed).items()}
    if architecture != "mistral":
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    shards = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def _weights(config, tokens, seed):
    random = np.random.default_rng(seed)
    head = config.get("head_dim", WIDTH // HEADS)

    def matrix(rows, columns):
        return random.normal(size=(rows, columns)) / columns**0.5

    def norm(width):
        return random.uniform(0.8, 1.2, width)

    weights = {"model.embed_tokens.weight": random.normal(size=(len(tokens), WIDTH)), "model.norm.weight": norm(WIDTH)}
    for number in range(LAYERS):
        layer = {"input_layernorm.weight": norm(WIDTH), "post_attention_layernorm.weight": norm(WIDTH)}
        for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            layer[f"self_attn.{name}_proj.weight"] = 1.5 * matrix(heads * head, WIDTH)
            if config["model_type"] == "qwen2":
                layer[f"self_attn.{name}_proj.bias"] = 0.3 * random.normal(size=heads * head)
            if config["model_type"] == "qwen3" and name != "v":
                layer[f"self_attn.{name}_norm.weight"] = norm(head)
        layer |= {f"mlp.{name}_proj.weight": matrix(FEED_FORWARD, WIDTH) for name in ("gate", "up")}
        for name, columns in (("self_attn.o_proj", HEADS * head), ("mlp.down_proj", FEED_FORWARD)):
            layer[f"{name}.weight"] = matrix(WIDTH, columns)
            layer[f"{name}.weight"][0] = 0
        weights |= {f"model.layers.{number}.{name}": array for name, array in layer.items()}
    if config["tie_word_embeddings"]:
        weights["model.embed_tokens.weight"] *= 0.1
        return weights
    # No layer writes channel 0, so the head can use it as a bias against every token but letters and spaces.
    weights["model.embed_tokens.weight"][:, 0] = 2
    weights["lm_head.weight"] = matrix(len(tokens), WIDTH)
    spelled = [token.replace(byte_symbols()[32], "a") for token in tokens]
    weights["lm_head.weight"][:, 0] = [0 if text.isascii() and text.isalpha() else -40 for text in spelled]
    return weights


if __name__ == "__main__":
    print(tiny_safetensors(*sys.argv[1:2]))
