"""Two GPUs that are really RAM, so that the CUDA path runs on any machine.

They refuse operands on different devices, delay a non-blocking copy until someone waits for it, count kernels, and
fail when told to. They say nothing of real drivers, or of speed.
"""

import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
NO_KERNEL = {"__get__", "__set__", "__getitem__", "__len__", "view", "numel", "size", "dim", "is_floating_point"}


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", CPU)


def put(result, place):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor):
            tensor.untyped_storage().place = place
    return result


class Stream:
    def __init__(self, _device):
        self.copies = []

    def record_event(self):
        return self

    def synchronize(self):
        with torch._C.DisableTorchFunction():
            while self.copies:
                torch.Tensor.copy_(*self.copies.pop(0))


class PretendGpus(TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.kernels = Counter()
        self.pageable_copies = 0
        self.fault = lambda operation, places: None
        self._thread = threading.local()
        card = SimpleNamespace(name="Pretend", major=6, minor=1, total_memory=1 << 30)
        for name, stand_in in {
            "Stream": Stream,
            "stream": self._on_stream,
            "current_stream": Stream,
            "device_count": lambda: 2,
            "get_device_properties": lambda _: card,
            "mem_get_info": lambda _: (1 << 30, 1 << 30),
            "memory_allocated": lambda _: 0,
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)

    @contextmanager
    def _on_stream(self, stream):
        self._thread.stream = stream
        # A mode holds for one thread only.
        with nullcontext() if threading.current_thread() is threading.main_thread() else self:
            try:
                yield
            finally:
                self._thread.stream = None

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__" and (asked := function.__self__.__name__) in ("device", "is_cpu", "is_cuda"):
            place = place_of(args[0])
            return {"device": place, "is_cpu": place == CPU, "is_cuda": place != CPU}[asked]
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        places = {place_of(tensor) for tensor in tensors if tensor.dim() or place_of(tensor) != CPU}
        if name in NO_KERNEL or name == "_parse_to" or (name == "contiguous" and args[0].is_contiguous()):
            return function(*args, **kwargs)
        self.fault(name, {str(place) for place in places})
        if name in ("to", "cpu"):
            copy = kwargs.pop("copy", False)
            place, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs) if name == "to" else (CPU, None)
            source, place = args[0], place or place_of(args[0])
            result = source.to(dtype or source.dtype, copy=copy or place != place_of(source))
            return source if result is source else self._copied(put(result, place), source)
        if name in ("copy_", "__setitem__"):
            target, source = (args[0], args[1]) if name == "copy_" else (args[0][args[1]], args[2])
            if kwargs.get("non_blocking") and (stream := getattr(self._thread, "stream", None)):
                self.pageable_copies += place_of(source) == CPU and not hasattr(source.untyped_storage(), "pinned")
                stream.copies.append((target, source))
            else:
                target.copy_(source)
            return self._copied(target, source)
        if kwargs.get("device") is not None:
            place, pinned = torch.device(kwargs.pop("device")), kwargs.pop("pin_memory", False)
            result = put(function(*args, **kwargs), place)
            if pinned:
                result.untyped_storage().pinned = True
            self.kernels[str(place)] += name != "empty"
            return result
        assert len(places) <= 1, f"{name} has operands on {places}"
        place = next(iter(places), CPU)
        assert name != "numpy" or place == CPU
        self.kernels[str(place)] += 1
        return put(function(*args, **kwargs), place)

    def _copied(self, target, source):
        """Only contiguous tensors of one type are copied without a kernel."""
        if target.dtype != source.dtype or not (target.is_contiguous() and source.is_contiguous()):
            self.kernels.update({str(place_of(target)), str(place_of(source))})
        return target
