"""Writes llama-architecture safetensors as a GGUF file, without torch and one tensor at a time."""

import math
import os
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Encoding
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

from kvmesh.errors import SetupError
from kvmesh_cli.provision import architecture, checkpoint, vocabulary
from kvmesh_cli.provision.architecture import Llama, Tensor

_STORED_AS: dict[str, np.dtype[np.generic]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype("<u2")}
# Small enough that the float32 copy of a large model's embeddings is never whole in memory.
_ROWS_AT_ONCE = 1024


def check(folder: Path) -> None:
    """Raises the SetupError that `write_gguf` would for anything but the weights, which need not be there."""
    vocabulary.read(folder, architecture.read(folder).vocab_size)


def write_gguf(folder: Path, target: Path, *, name: str, quant: str) -> None:
    """Converts to Q8_0 or F16. A SetupError says what about the model prevents that, and calls the model "it"."""
    model = architecture.read(folder)
    tokenizer = vocabulary.read(folder, model.vocab_size)
    stored = _stored_tensors(folder)
    _check_tensors(model, stored)
    plan = [(tensor, _encoding(tensor, Encoding[quant])) for tensor in model.tensors()]

    file = gguf.GGUFWriter(target, "llama")
    file.add_name(name)
    file.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quant}"])
    file.add_quantization_version(gguf.GGML_QUANT_VERSION)
    model.add_to(file)
    tokenizer.add_to(file)
    for tensor, encoding in plan:
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, encoding)
        file.add_tensor_info(tensor.target, shape, np.dtype(np.uint8), math.prod(shape), encoding)
    if (divisors := model.rope_divisors()) is not None:
        file.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)

    try:
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_ti_data_to_file()
        with Progress(console=Console(stderr=True)) as progress:
            for tensor, encoding in progress.track(plan, description=f"Converting {name} to {quant}"):
                file.write_tensor_data(_encode(tensor, stored[tensor.source], encoding, model.head_width))
        if divisors is not None:
            file.write_tensor_data(divisors)
    finally:
        file.close()
    with target.open("rb") as written:
        os.fsync(written.fileno())


def _stored_tensors(folder: Path) -> dict[str, LocalTensor]:
    stored: dict[str, LocalTensor] = {}
    for name in checkpoint.weight_files(folder):
        try:
            tensors = SafetensorsLocal(folder / name).tensors
            size = (folder / name).stat().st_size
        except FileNotFoundError as error:
            raise SetupError(f"it has no {name}") from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise SetupError(f"its {name} cannot be read as safetensors ({error})") from error
        if any(tensor.data_range.offset + tensor.data_range.size > size for tensor in tensors.values()):
            raise SetupError(f"its {name} is cut short")
        stored |= tensors
    return stored


def _check_tensors(model: Llama, stored: dict[str, LocalTensor]) -> None:
    expected = {tensor.source: tensor.shape for tensor in model.tensors()}
    for name, tensor in stored.items():
        # Some checkpoints also save what is derived: RoPE's frequencies, and a second copy of tied embeddings.
        if name.endswith("rotary_emb.inv_freq") or (name == "lm_head.weight" and model.tie_word_embeddings):
            continue
        if tensor.dtype not in _STORED_AS:
            raise SetupError(f"its weights are already quantized ({name} is {tensor.dtype})")
        if name not in expected:
            raise SetupError(f"its tensor {name} has no place in the llama architecture")
        if tensor.shape != expected[name]:
            raise SetupError(f"its tensor {name} is {tensor.shape}, where config.json implies {expected[name]}")
        if tensor.data_range.size != math.prod(tensor.shape) * _STORED_AS[tensor.dtype].itemsize:
            raise SetupError(f"its tensor {name} has the wrong number of bytes")
    if missing := [name for name in expected if name not in stored]:
        raise SetupError(f"it has no tensor {missing[0]}")


def _encoding(tensor: Tensor, wanted: Encoding) -> Encoding:
    if len(tensor.shape) == 1:
        return Encoding.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return wanted if tensor.shape[-1] % block == 0 else Encoding.F16


def _encode(tensor: Tensor, stored: LocalTensor, encoding: Encoding, head_width: int) -> NDArray[np.uint8]:
    source = stored.mmap_bytes().view(_STORED_AS[stored.dtype]).reshape(tensor.shape[0], -1)
    order = np.arange(len(source))
    if tensor.rotated:
        # transformers rotates each head's first half against its second; the engine rotates neighbours.
        order = order.reshape(-1, 2, head_width // 2).transpose(0, 2, 1).ravel()
    encoded = np.empty(gguf.quant_shape_to_byte_shape(source.shape, encoding), np.uint8)
    limit = np.finfo(np.float32 if encoding == Encoding.F32 else np.float16).max
    for start in range(0, len(order), _ROWS_AT_ONCE):
        batch = slice(start, start + _ROWS_AT_ONCE)
        rows = source[order[batch]]
        # NumPy has no bfloat16, which is the upper half of a float32.
        values = (rows.astype(np.uint32) << 16).view(np.float32) if stored.dtype == "BF16" else rows.astype(np.float32)
        if not np.abs(values).max() <= limit:
            raise SetupError(f"its tensor {tensor.source} has values that {encoding.name} cannot hold")
        encoded[batch] = gguf.quantize(values, encoding).view(np.uint8)
    return encoded
