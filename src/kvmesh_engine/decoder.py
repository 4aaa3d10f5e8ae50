"""A Llama-family model whose layers and head stream from safetensors files."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from kvmesh.errors import SetupError
from kvmesh_engine import devices
from kvmesh_engine.architecture import read_architecture
from kvmesh_engine.blocks import Block, Stored, Weights, map_safetensors
from kvmesh_engine.config import DISK, StreamConfig
from kvmesh_engine.kv import KvCache, KvShape
from kvmesh_engine.layer import Batch, rms_norm, run_layer
from kvmesh_engine.linear import limit_kernel_caches, linear, own_choice_of_kernels
from kvmesh_engine.runner import Runner
from kvmesh_engine.statistics import Statistics

BATCH_TOKENS = 256
# A streamed layer serves this many of a prompt's tokens each time that it is loaded.
SWEEP_TOKENS = 4096


class Decoder:
    def __init__(
        self,
        folder: Path,
        files: Sequence[Path],
        config: StreamConfig,
        dtype: torch.dtype | None = None,
        host_memory: int | None = None,
    ) -> None:
        limit_kernel_caches()
        if config.verify_devices:
            devices.verify(config)
        self.model, context = read_architecture(folder, config.max_seq_len)
        model = self.model
        stored = {name: item for file in files for name, item in map_safetensors(file).items()}
        table = (model.vocabulary, model.width)
        embedding = _find(stored, "model.embed_tokens.weight", table)
        self.dtype = dtype or (torch.float32 if embedding.tensor.dtype == torch.float64 else embedding.tensor.dtype)
        self.kv_shape = KvShape(len(model.windows), model.kv_heads, model.head_size, context, self.dtype)
        on_disk = config.weights_device in (None, DISK)
        self._home = devices.CPU if on_disk else torch.device(str(config.weights_device))

        def load(name: str, shape: tuple[int, ...]) -> Stored:
            found = _find(stored, name, shape)
            return found if on_disk else Stored(found.copy_to(self._home, self.dtype))

        self._embedding = load("model.embed_tokens.weight", table)
        blocks = [
            Block({name: load(f"model.layers.{n}.{name}", s) for name, s in model.layer_shapes().items()}, self.dtype)
            for n in range(len(model.windows))
        ]
        # As in transformers, a head in the files wins over a config.json that calls it tied.
        head = self._embedding if model.tied and "lm_head.weight" not in stored else load("lm_head.weight", table)
        norm = load("model.norm.weight", (model.width,))
        # In pieces no larger than a layer, the head needs no more room to stream than a layer does.
        rows = max(1, (blocks[0].size - 512) // (model.width * self.dtype.itemsize) - 1)
        for start in range(0, model.vocabulary, rows):
            piece = {"head": head.rows(start, start + rows)} | ({} if start else {"norm": norm})
            blocks.append(Block(piece, self.dtype, layer=False))
        self._head = range(len(model.windows), len(blocks))
        self._frequencies = torch.tensor(model.frequencies)
        self.runner = Runner(blocks, config, Statistics(), host_memory)
        self.sweep = SWEEP_TOKENS if self.runner.memory()["streamed_layers"] else BATCH_TOKENS

    def new_kv(self) -> KvCache:
        return KvCache(self.kv_shape, self._home)

    def forward(
        self, kv: KvCache, tokens: list[int], *, logits: bool, between_batches: Callable[[], None] = lambda: None
    ) -> Tensor | None:
        """Appends the tokens, and returns the last one's logits if asked to. If it raises, `kv` holds what it held."""
        kv.reserve(kv.length + len(tokens))
        device = self.runner.device
        with torch.inference_mode(), own_choice_of_kernels():
            try:
                result = self._pass(kv, tokens, logits, between_batches)
            except RuntimeError:
                if self.runner.device == device:
                    raise
                # The device that failed took the tokens' states with it.
                result = self._pass(kv, tokens, logits, between_batches)
        kv.length += len(tokens)
        return result

    def _pass(self, kv: KvCache, tokens: list[int], logits: bool, between_batches: Callable[[], None]) -> Tensor | None:
        def layer(number: int, batches: list[Batch], weights: Weights, device: torch.device) -> list[Batch]:
            results = []
            for batch in batches:
                between_batches()
                outputs = batch.hidden.shape[0]
                if number == self._head.start - 1:
                    # Nothing reads the last layer's states but the head.
                    outputs = int(logits and batch is batches[-1])
                results.append(run_layer(self.model, number, weights, batch.to(device), kv, outputs))
            return results

        batches = [
            self._embed(kv.length + first, tokens[first : first + BATCH_TOKENS])
            for first in range(0, len(tokens), BATCH_TOKENS)
        ]
        for number in range(self._head.start):
            batches = self.runner.run(number, partial(layer, number, batches))
        if not logits:
            return None
        state, pieces = batches[-1].hidden, []
        for index in self._head:
            state, piece = self.runner.run(index, partial(self._score, state))
            pieces.append(piece)
        return torch.cat(pieces, 1)[0].float()

    def _embed(self, start: int, tokens: list[int]) -> Batch:
        angles = torch.arange(start, start + len(tokens)).view(-1, 1, 1) * self._frequencies
        cos, sin = ((part * self.model.rope_scale).to(self.dtype) for part in (angles.cos(), angles.sin()))
        hidden = self._embedding.gather(tokens).to(self.dtype)
        # The sign makes rotating a head a matter of swapping its halves.
        return Batch(start, hidden, torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1))

    def _score(self, state: Tensor, weights: Weights, device: torch.device) -> tuple[Tensor, Tensor]:
        state = state.to(device)
        if "norm" in weights:
            state = rms_norm(state, weights["norm"], self.model.epsilon)
        return state, linear(state, weights["head"]).cpu()


def _find(stored: Mapping[str, Stored], name: str, shape: tuple[int, ...]) -> Stored:
    if name not in stored:
        raise SetupError(f"the model's files have no floating-point tensor {name}")
    if (found := tuple(stored[name].tensor.shape)) != shape:
        raise SetupError(f"the model's {name} has the shape {found}, but its config.json implies {shape}")
    return stored[name]
