"""Random LoRAs, control vectors and an image projector for the tiny llama model."""

import base64
import struct
import zlib

import gguf
import numpy as np

from tiny_models import HEAD_WIDTH, LAYERS, WIDTH


def _write(path, file, tensors):
    for name, values in tensors.items():
        file.add_tensor(name, np.asarray(values, np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


def lora(path, seed):
    random, file = np.random.default_rng(seed), gguf.GGUFWriter(path, "llama")
    file.add_type(gguf.GGUFType.ADAPTER)
    file.add_string(gguf.Keys.Adapter.TYPE, "lora")
    file.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 4)
    shapes = {"lora_a": (4, WIDTH), "lora_b": (HEAD_WIDTH, 4)}
    names = ((f"blk.{layer}.attn_v.weight.{part}", shape) for layer in range(LAYERS) for part, shape in shapes.items())
    return _write(path, file, {name: random.standard_normal(shape) / 6 for name, shape in names})


def control_vector(path, seed):
    random = np.random.default_rng(seed)
    directions = {
        f"direction.{layer}": random.standard_normal(WIDTH) * (np.arange(WIDTH) > 0) / 8 for layer in range(1, LAYERS)
    }
    return _write(path, gguf.GGUFWriter(path, "controlvector"), directions)


def projector(path):
    """A one-layer vision encoder of Gemma 3's kind, which turns an image into 16 tokens."""
    random, file, width, patch, side = np.random.default_rng(0), gguf.GGUFWriter(path, "clip"), 32, 8, 128
    file.add_clip_has_vision_encoder(True)
    file.add_clip_projector_type("gemma3")
    file.add_vision_use_gelu(True)
    file.add_vision_attention_layernorm_eps(1e-6)
    file.add_vision_image_mean([0.5] * 3)
    file.add_vision_image_std([0.5] * 3)
    sizes = {"image_size": side, "patch_size": patch, "embedding_length": width, "feed_forward_length": 2 * width}
    for key, size in (sizes | {"projection_dim": WIDTH, "block_count": 1, "attention.head_count": 2}).items():
        file.add_uint32(f"clip.vision.{key}", size)
    shapes = {"v.patch_embd": (width, 3, patch, patch), "v.position_embd": ((side // patch) ** 2, width)}
    shapes |= {f"v.blk.0.attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
    shapes |= {
        "v.blk.0.ffn_up": (2 * width, width),
        "v.blk.0.ffn_down": (width, 2 * width),
        "mm.input_projection": (width, WIDTH),
    }
    norms = ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln", "mm.soft_emb_norm")
    tensors = {f"{name}.weight": random.standard_normal(shape) / 5 for name, shape in shapes.items()}
    return _write(path, file, tensors | {f"{name}.weight": np.ones(width) for name in norms})


def image(colour):
    """A content part with a PNG of one colour."""

    def block(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, pixels = struct.pack(">IIBBBBB", 8, 8, 8, 2, 0, 0, 0), (b"\0" + bytes(colour) * 8) * 8
    png = b"\x89PNG\r\n\x1a\n" + block(b"IHDR", header) + block(b"IDAT", zlib.compress(pixels)) + block(b"IEND", b"")
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}}
