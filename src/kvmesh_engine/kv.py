"""One sequence's keys and values, on the weights device."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_LEAST_ROWS = 256


@dataclass(frozen=True)
class KvShape:
    layers: int
    heads: int
    head_size: int
    length: int
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return self.heads * self.head_size * self.dtype.itemsize


class KvCache:
    """A plane for each layer's K and then each layer's V, with a row for each token.

    So any range of tokens is contiguous, and a GPU moves it without a kernel. Rows are written at a position, never
    appended, so a layer that runs twice does no harm. Its owner raises `length` once every layer has run.
    """

    def __init__(self, shape: KvShape, device: torch.device) -> None:
        self.shape, self.device, self.length = shape, device, 0
        self._planes = [self._plane(0) for _ in range(2 * shape.layers)]

    def _plane(self, rows: int) -> Tensor:
        return torch.empty(rows, self.shape.heads, self.shape.head_size, dtype=self.shape.dtype, device=self.device)

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self._planes)

    def reserve(self, tokens: int) -> None:
        if tokens > self.shape.length:
            raise ValueError(f"{tokens} tokens do not fit in a KV cache of {self.shape.length}")
        # The last plane grows last, also when memory ran out halfway.
        if tokens > len(self._planes[-1]):
            rows = min(self.shape.length, max(_LEAST_ROWS, tokens + tokens // 2))
            for number, plane in enumerate(self._planes):
                self._planes[number] = self._plane(rows)
                self._planes[number][: self.length].copy_(plane[: self.length])

    def extend(self, layer: int, start: int, keys: Tensor, values: Tensor, first: int = 0) -> tuple[Tensor, Tensor]:
        """Writes rows from `start` on, and returns those from `first` to their end, where the new ones are."""
        stop = start + keys.shape[0]
        key_plane, value_plane = self._planes[layer], self._planes[self.shape.layers + layer]
        key_plane[start:stop] = keys.to(self.shape.dtype).contiguous()
        value_plane[start:stop] = values.to(self.shape.dtype).contiguous()
        return key_plane[first:stop].to(keys.device), value_plane[first:stop].to(keys.device)

    def save(self, file: int, tokens: int, offsets: Sequence[int]) -> None:
        for rows, offset in self._extents(file, tokens, offsets):
            data = _bytes(rows.cpu())
            while data:
                written = os.pwrite(file, data, offset)
                data, offset = data[written:], offset + written

    def restore(self, file: int, tokens: int, offsets: Sequence[int]) -> None:
        self.length = 0
        self.reserve(tokens)
        for rows, offset in self._extents(file, tokens, offsets):
            in_ram = rows if rows.is_cpu else torch.empty(rows.shape, dtype=rows.dtype)
            data = _bytes(in_ram)
            while data:
                if not (read := os.preadv(file, [data], offset)):
                    raise ValueError("the file ended early")
                data, offset = data[read:], offset + read
            rows.copy_(in_ram)
        self.length = tokens

    def _extents(self, file: int, tokens: int, offsets: Sequence[int]) -> Iterator[tuple[Tensor, int]]:
        if len(offsets) != len(self._planes):
            raise ValueError(f"there are {len(self._planes)} planes, but {len(offsets)} offsets")
        if min(offsets) < 0 or max(offsets) + tokens * self.shape.row_bytes > os.fstat(file).st_size:
            raise ValueError("the rows lie outside the file")
        return zip((plane[:tokens] for plane in self._planes if tokens), offsets, strict=False)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def describe(shape: KvShape, caches: Sequence[KvCache]) -> dict[str, object]:
    return vars(shape) | {
        "dtype": str(shape.dtype).removeprefix("torch."),
        "sequences": len(caches),
        "tokens": sum(cache.length for cache in caches),
        "bytes": sum(cache.nbytes for cache in caches),
    }
