"""Weights that are used together, and the mapped safetensors files that may hold them."""

import mmap
import os
import warnings
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Self

import msgspec
import torch
from torch import Tensor

from kvmesh.errors import SetupError

Weights = Mapping[str, Tensor]

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
# A fault also maps its neighbours in the page cache, up to a huge page.
_NEIGHBOURHOOD = 2 << 20


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class MappedFile:
    def __init__(self, path: Path, *, writable: bool) -> None:
        self.file = path.open("r+b" if writable else "rb", buffering=0)
        weakref.finalize(self, self.file.close)
        self.map = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)


@dataclass(frozen=True)
class Extent:
    source: MappedFile
    start: int
    stop: int

    def drop(self) -> None:
        """Takes the pages out of this process. They stay in the page cache for as long as the system has room."""
        start = self.start - self.start % _NEIGHBOURHOOD
        self.source.map.madvise(mmap.MADV_DONTNEED, start, self.stop + -self.stop % _NEIGHBOURHOOD - start)

    def read_ahead(self) -> None:
        """Brings the pages into the page cache. MADV_WILLNEED would stop at the disk's read-ahead limit."""
        scratch = memoryview(bytearray(1 << 20))
        for offset in range(self.start, self.stop, len(scratch)):
            os.preadv(self.source.file.fileno(), [scratch[: self.stop - offset]], offset)


@dataclass(frozen=True)
class Stored:
    """A tensor on the weights device. With an extent it is a view of a file."""

    tensor: Tensor
    extent: Extent | None = None

    def rows(self, start: int, stop: int) -> Self:
        part, row = self.tensor[start:stop], self.tensor[0].nbytes
        if not self.extent:
            return replace(self, tensor=part)
        first = self.extent.start + start * row
        return replace(self, tensor=part, extent=Extent(self.extent.source, first, first + part.nbytes))

    def gather(self, indices: list[int]) -> Tensor:
        """These rows in RAM, with no kernel on a GPU and no page mapped."""
        rows = torch.empty(len(indices), *self.tensor.shape[1:], dtype=self.tensor.dtype)
        for row, index in zip(rows.view(torch.uint8), indices, strict=True):
            if self.extent:
                os.preadv(self.extent.source.file.fileno(), [row.numpy().data], self.extent.start + index * row.nbytes)
            else:
                row.copy_(self.tensor[index].view(torch.uint8))
        return rows

    def copy_to(self, device: torch.device, dtype: torch.dtype | None) -> Tensor:
        """Converts before it moves, since the device may be one that runs no kernels."""
        if not self.extent:
            return self.tensor.to(dtype or self.tensor.dtype).to(device)
        copy = self.tensor.to(dtype or self.tensor.dtype, copy=device.type == "cpu").to(device)
        self.extent.drop()
        return copy


class Block:
    """A layer, or a piece of the head. `dtype` is the one to compute in; by default each tensor keeps its own."""

    def __init__(self, stored: Mapping[str, Stored], dtype: torch.dtype | None = None, *, layer: bool = True) -> None:
        self.stored, self.dtype, self.is_layer = stored, dtype, layer
        self.tensors = {name: item.tensor for name, item in stored.items()}
        self.extents = _merged(item.extent for item in stored.values() if item.extent)
        self.converts = any(dtype not in (None, tensor.dtype) for tensor in self.tensors.values())
        self.size = sum(self._room(tensor) for tensor in self.tensors.values())

    def _room(self, tensor: Tensor) -> int:
        size = tensor.numel() * (self.dtype or tensor.dtype).itemsize
        # Kernels want their operands aligned.
        return size + -size % 256

    def views(self, buffer: Tensor) -> Weights:
        """Where each tensor goes in a buffer of at least `size` bytes."""
        views, offset = {}, 0
        for name, tensor in self.tensors.items():
            room = buffer[offset : (offset := offset + self._room(tensor))]
            views[name] = room.view(self.dtype or tensor.dtype)[: tensor.numel()].view(tensor.shape)
        return views

    def copy_into(self, views: Weights) -> None:
        for name, tensor in self.tensors.items():
            views[name].copy_(tensor, non_blocking=views[name].is_cuda)
        self.drop()

    def drop(self) -> None:
        for extent in self.extents:
            extent.drop()

    def read_ahead(self) -> None:
        for extent in self.extents:
            extent.read_ahead()


def _merged(extents: Iterable[Extent]) -> list[Extent]:
    merged: list[Extent] = []
    for extent in sorted(extents, key=lambda extent: (id(extent.source), extent.start)):
        if merged and (merged[-1].source, merged[-1].stop) == (extent.source, extent.start):
            merged[-1] = replace(merged[-1], stop=extent.stop)
        else:
            merged.append(extent)
    return merged


def map_safetensors(path: Path, *, writable: bool = False) -> dict[str, Stored]:
    """The file's floating-point tensors. The safetensors library does not say where they are, which dropping needs."""
    try:
        source = MappedFile(path, writable=writable)
        data = 8 + int.from_bytes(source.map[:8], "little")
        if data > min(len(source.map), 100_000_000):
            raise ValueError("it is not a safetensors file")
        header = msgspec.json.decode(source.map[8:data], type=dict[str, object])
        header.pop("__metadata__", None)
        found = {}
        for name, entry in msgspec.convert(header, dict[str, _Entry]).items():
            start, stop = (data + offset for offset in entry.data_offsets)
            if stop > len(source.map):
                raise ValueError("it is truncated")
            if entry.dtype in _DTYPES and (count := prod(entry.shape)):
                with warnings.catch_warnings(action="ignore"):  # that the buffer is read-only
                    tensor = torch.frombuffer(source.map, dtype=_DTYPES[entry.dtype], count=count, offset=start)
                found[name] = Stored(tensor.view(entry.shape), Extent(source, start, stop))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    return found
