"""Takes over the modules of a loaded model, so that each runs on the compute device."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import Cache

from kvmesh.errors import SetupError
from kvmesh_engine import devices
from kvmesh_engine.blocks import Block, Stored, Weights, map_safetensors
from kvmesh_engine.config import DISK, StreamConfig
from kvmesh_engine.moving import moved, visiting
from kvmesh_engine.runner import Runner
from kvmesh_engine.statistics import Statistics

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)$")


def home_of(model: nn.Module, config: StreamConfig) -> torch.device:
    """Where KV is kept."""
    if config.weights_device is None:
        return next(model.parameters()).device
    return devices.CPU if config.weights_device == DISK else torch.device(config.weights_device)


@contextmanager
def intercepted(model: nn.Module, config: StreamConfig, statistics: Statistics) -> Iterator[Runner]:
    """Afterwards the model is as it was."""
    units = list(_units(model, ""))
    if all(number is None for _, number in units):
        raise SetupError(f"{type(model).__name__} has no modules named layers.N")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise SetupError("some of the model's weights are not loaded; load it without a device_map")
    if config.verify_devices:
        devices.verify(config)
    home = home_of(model, config)
    with ExitStack() as undo:
        stored = undo.enter_context(_stored(list(model.parameters()), config.weights_device))
        # A head that is tied to the embedding shares its block.
        blocks: dict[tuple[tuple[str, int], ...], Block] = {}
        indices = []
        for module, number in units:
            key = tuple((name, id(parameter)) for name, parameter in module.named_parameters(remove_duplicate=False))
            blocks.setdefault(key, Block({name: stored[address] for name, address in key}, layer=number is not None))
            indices.append(list(blocks).index(key))
        runner = Runner(list(blocks.values()), config, statistics)
        undo.callback(runner.close)
        for (module, number), index in zip(units, indices, strict=True):
            undo.enter_context(_Detour(module, number, home, partial(runner.run, index)).installed())
        check = partial(_before_the_model, config, home)
        undo.callback(model.register_forward_pre_hook(check, with_kwargs=True).remove)
        yield runner


def _units(module: nn.Module, path: str) -> Iterator[tuple[nn.Module, int | None]]:
    """Whole layers with their numbers, and the other modules that have weights: embedding, final norm and head."""
    if not any(True for _ in module.parameters()):
        return
    if found := _LAYER.search(path):
        yield module, int(found[1])
    elif inner := [unit for name, child in module.named_children() for unit in _units(child, f"{path}.{name}")]:
        yield from inner
    else:
        yield module, None


@contextmanager
def _stored(parameters: list[nn.Parameter], weights_device: str | None) -> Iterator[dict[int, Stored]]:
    """Keeps the parameters on the weights device meanwhile. They are found by their `id`."""
    origins = [parameter.device for parameter in parameters]
    stored = {}
    try:
        # A copy made in the caller's inference mode could never be trained again.
        with torch.inference_mode(False):
            spilled = _spill(parameters) if weights_device == DISK else {}
            for parameter in parameters:
                device = parameter.device if weights_device in (None, DISK) else weights_device
                stored[id(parameter)] = spilled.get(str(id(parameter))) or Stored(parameter.data.to(device))
                parameter.data = stored[id(parameter)].tensor
        yield stored
    finally:
        with torch.inference_mode(False):
            for parameter, origin in zip(parameters, origins, strict=True):
                if id(parameter) in stored:
                    parameter.data = stored[id(parameter)].copy_to(origin, None)


def _spill(parameters: list[nn.Parameter]) -> dict[str, Stored]:
    # Not the system's temporary folder, which is often in memory.
    with tempfile.TemporaryDirectory(dir=user_cache_path("kvmesh", ensure_exists=True)) as folder:
        path = Path(folder) / "weights.safetensors"
        save_file({str(id(parameter)): parameter.data.contiguous() for parameter in parameters}, path)
        return map_safetensors(path, writable=True)


class _Detour:
    def __init__(self, module: nn.Module, number: int | None, home: torch.device, run: Callable[..., Any]) -> None:
        self._module, self._number, self._home, self._run = module, number, home, run
        self._forward = module.forward
        parts = [(f"{path}." if path else "", part) for path, part in module.named_modules(remove_duplicate=False)]
        self._parameters = [
            (part._parameters, name, prefix + name)
            for prefix, part in parts
            for name, _ in part.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self._buffers = [(part._buffers, name) for _, part in parts for name, _ in part.named_buffers(recurse=False)]

    @contextmanager
    def installed(self) -> Iterator[None]:
        attributes = vars(self._module)
        own = attributes.get("forward")
        if isinstance(own, _Detour):
            raise SetupError("the model is attached to another Streamer")
        attributes["forward"] = self
        try:
            yield
        finally:
            del attributes["forward"]
            attributes.update({"forward": own} if own else {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        origin = next((value.device for value in given if isinstance(value, Tensor)), self._home)
        cache = next((value for value in given if isinstance(value, Cache)), None)

        def work(weights: Weights, device: torch.device) -> Any:
            no_kv = cache is None or self._number is None
            kv = nullcontext() if no_kv else visiting(cache, self._number, device, self._home)  # type: ignore[arg-type]
            with torch.no_grad(), self._holding(weights, device), kv:
                result = moved(self._forward(*moved(args, device), **moved(kwargs, device)), origin)
                # An error must show while the cache can still be put back.
                devices.synchronize(device)
                return result

        return self._run(work)

    @contextmanager
    def _holding(self, weights: Weights, device: torch.device) -> Iterator[None]:
        swaps: list[tuple[dict[str, Any], str, Any]] = [(t, name, weights[path]) for t, name, path in self._parameters]
        swaps += [(table, name, moved(table[name], device)) for table, name in self._buffers]
        before = [(table, name, table[name]) for table, name, _ in swaps]
        try:
            for table, name, tensor in swaps:
                table[name] = tensor
            yield
        finally:
            for table, name, tensor in before:
                table[name] = tensor


def _before_the_model(
    config: StreamConfig, home: torch.device, _model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    inputs = [value for value in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if value is not None]
    if config.max_seq_len and inputs:
        held = sum(int(value.get_seq_length()) for value in kwargs.values() if isinstance(value, Cache))
        if (tokens := held + inputs[0].shape[1]) > config.max_seq_len:
            raise ValueError(f"{tokens} tokens are more than max_seq_len, {config.max_seq_len}")
    # The model computes masks and positions where its input is, and `generate` puts that beside the weights.
    if home.type == "cuda" and home != torch.device(config.compute_device):
        return moved((args, kwargs), devices.CPU)
    return None
