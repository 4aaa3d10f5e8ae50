"""Writes small safetensors checkpoints with random weights, byte by byte."""

import json

import numpy as np

from tiny_models import byte_symbols

WIDTH, HEADS, KV_HEADS, HEAD_WIDTH, INNER, VOCABULARY = 64, 4, 2, 32, 80, 288
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_WIDTH,
    "rope_theta": 1000,
}
BYTE_LEVEL = {
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    "added_tokens": [{"id": 257, "content": "</s>", "special": True}],
    "model": {"vocab": {text: n for n, text in enumerate([*byte_symbols(), "ab"])}, "merges": [["a", "b"]]},
}
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "ab", "bc", "▁a"]
SENTENCEPIECE = {
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False},
    "added_tokens": [{"id": n, "content": PIECES[n], "special": True} for n in range(3)],
    "model": {
        "byte_fallback": True,
        "unk_token": "<unk>",
        "vocab": {text: n for n, text in enumerate(PIECES)},
        "merges": ["b c", "a b", "▁ a"],
    },
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}


def random_weights(config):
    """Values that bfloat16 and float16 both hold, so that the reference sees what the file stores."""
    random = np.random.default_rng(0)
    shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (VOCABULARY, WIDTH)
    for layer in range(2):
        for module, shape in {
            "input_layernorm": (WIDTH,),
            "post_attention_layernorm": (WIDTH,),
            "self_attn.q_proj": (HEADS * HEAD_WIDTH, WIDTH),
            "self_attn.k_proj": (KV_HEADS * HEAD_WIDTH, WIDTH),
            "self_attn.v_proj": (KV_HEADS * HEAD_WIDTH, WIDTH),
            "self_attn.o_proj": (WIDTH, HEADS * HEAD_WIDTH),
            "mlp.gate_proj": (INNER, WIDTH),
            "mlp.up_proj": (INNER, WIDTH),
            "mlp.down_proj": (WIDTH, INNER),
        }.items():
            shapes[f"model.layers.{layer}.{module}.weight"] = shape
            if config.get("attention_bias") and module.startswith("self_attn"):
                shapes[f"model.layers.{layer}.{module}.bias"] = shape[:1]
    return {
        name: (random.integers(-64, 64, shape) / 256 + ("norm" in name) * 0.75).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_safetensors(path, weights, dtype):
    header, data = {}, b""
    for name, values in weights.items():
        forms = {"F32": values, "F16": values.astype(np.float16), "BF16": values.view(np.uint16)[..., 1::2]}
        raw = forms.get(dtype, values.astype(np.int8)).tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_checkpoint(folder, *, tokenizer=BYTE_LEVEL, dtype="BF16", weights=None, **config):
    folder.mkdir(exist_ok=True)
    weights = weights or random_weights(config)
    shards = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(weights)}
    for shard in set(shards.values()):
        write_safetensors(folder / shard, {name: weights[name] for name in weights if shards[name] == shard}, dtype)
    for name, content in {
        "config.json": CONFIG | config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"eos_token": "</s>"},
        "model.safetensors.index.json": {"weight_map": shards},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder
