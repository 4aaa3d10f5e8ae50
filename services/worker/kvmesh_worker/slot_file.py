"""llama.cpp's slot files, formats 2 and 4, for plain attention: where each token's rows lie in them."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvmesh.prefix import TOKEN_BYTES, Tokens

MAGIC = 0x67677371
VERSIONS = (2, 4)
_DRAFT_TRAILER = b"SDFT"


class UnknownLayout(Exception):
    """The file is not plain attention in a known format, or is incomplete."""


@dataclass(frozen=True)
class Plane:
    """The K or the V of one layer: a row for each token."""

    ggml_type: int
    row_bytes: int
    # If not 0 the file holds the plane transposed, in elements of this size.
    element_bytes: int = 0


@dataclass(frozen=True)
class Layout:
    version: int
    streams: int
    layers: int
    transposed: bool
    # The sizes of the K and V rotations, which only format 4 records.
    rotation: tuple[int, ...]
    planes: tuple[Plane, ...]

    @property
    def token_bytes(self) -> int:
        return sum(plane.row_bytes for plane in self.planes)


@dataclass(frozen=True, eq=False)
class SlotFile:
    layout: Layout
    tokens: Tokens
    # Where each plane's rows begin.
    offsets: tuple[int, ...]
    # For each position, the cell that holds it.
    cells: NDArray[np.intp]

    def _runs(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Positions `start` to `stop` as (first cell, count) of neighbouring cells."""
        cells = self.cells[start:stop]
        edges = [0, *(np.flatnonzero(np.diff(cells) != 1) + 1).tolist(), len(cells)]
        return [(int(cells[low]), high - low) for low, high in pairwise(edges)]

    def read_rows(self, descriptor: int, start: int, stop: int) -> Iterator[bytes]:
        """Each plane's rows for those positions, in position order and not transposed."""
        runs = self._runs(start, stop)
        for plane, offset in zip(self.layout.planes, self.offsets, strict=True):
            unit = plane.element_bytes or plane.row_bytes
            lanes = plane.row_bytes // unit
            data = b"".join(
                os.pread(descriptor, count * unit, offset + (lane * len(self.tokens) + cell) * unit)
                for lane in range(lanes)
                for cell, count in runs
            )
            if len(data) != (stop - start) * plane.row_bytes:
                raise UnknownLayout("the file has become shorter")
            yield _transpose(data, lanes, unit) if plane.element_bytes else data

    def write_rows(self, descriptor: int, index: int, start: int, rows: memoryview) -> None:
        """Writes plane `index` from position `start` on, into a file that `write_frame` began."""
        plane, offset = self.layout.planes[index], self.offsets[index]
        if not plane.element_bytes:
            _write(descriptor, rows, offset + start * plane.row_bytes)
            return
        unit, count = plane.element_bytes, len(rows) // plane.row_bytes
        lanes = memoryview(_transpose(rows, count, unit))
        for lane, at in enumerate(range(0, len(lanes), count * unit)):
            _write(descriptor, lanes[at : at + count * unit], offset + (lane * len(self.tokens) + start) * unit)


def _transpose(data: bytes | memoryview, rows: int, unit: int) -> bytes:
    return np.frombuffer(data, f"u{unit}").reshape(rows, -1).T.tobytes()


def _write(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    if os.pwrite(descriptor, data, offset) != len(data):
        raise OSError("the slot file was cut short")


class _Cursor:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._size = os.fstat(descriptor).st_size
        self.at = 0

    @property
    def left(self) -> int:
        return self._size - self.at

    def skip(self, count: int) -> int:
        if count > self.left:
            raise UnknownLayout("the file ends early")
        self.at += count
        return self.at - count

    def peek(self, count: int) -> bytes:
        return os.pread(self._descriptor, count, self.at)

    def take(self, count: int) -> bytes:
        return os.pread(self._descriptor, count, self.skip(count))

    def unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{fields}", self.take(struct.calcsize(f"<{fields}")))


def read_version(descriptor: int) -> int:
    magic, version = _Cursor(descriptor).unpack("II")
    if magic != MAGIC:
        raise UnknownLayout("not a slot file")
    return int(version)


def parse(descriptor: int) -> SlotFile:
    """Accounts for every byte of the file, and checks that it has one cell for each position from 0 on."""
    version = read_version(descriptor)
    if version not in VERSIONS:
        raise UnknownLayout(f"slot file format {version}")
    cursor = _Cursor(descriptor)
    tokens = _read_tokens(cursor, version)
    (streams,) = cursor.unpack("I")
    empty = 0
    while (count := cursor.unpack("I")[0]) == 0 and empty < streams:
        empty += 1
    if empty >= streams or count != len(tokens):
        raise UnknownLayout("the cells do not match the tokens")
    cells = _read_cells(cursor, count)
    transposed, layers = cursor.unpack("II")
    rotation = cursor.unpack("II") if version >= 4 else ()
    if transposed > 1 or not layers:
        raise UnknownLayout("not an attention section")
    found = [_read_plane(cursor, count, transposed=index >= layers and transposed) for index in range(2 * layers)]
    if any(cursor.take(4 * (streams - empty - 1))):
        raise UnknownLayout("more than one stream has cells")
    # A draft model's state only makes its guesses better, so it is left behind.
    if cursor.peek(4) == _DRAFT_TRAILER:
        cursor.skip(8)
        for _ in range(2):
            cursor.skip(cursor.unpack("Q")[0])
    if cursor.left:
        raise UnknownLayout("there is more than one section")
    planes, offsets = zip(*found, strict=True)
    return SlotFile(Layout(version, streams, layers, bool(transposed), rotation, planes), tokens, offsets, cells)


def read_tokens(descriptor: int) -> Tokens:
    return _read_tokens(_Cursor(descriptor), read_version(descriptor))


def _read_tokens(cursor: _Cursor, version: int) -> Tokens:
    cursor.skip(8)
    words = Tokens(cursor.take(cursor.unpack("I")[0] * TOKEN_BYTES))
    if version < 4:
        return words
    if words[:3].ids() != [-1, 1, len(words) - 4] or words[-1:].ids() != [0]:
        raise UnknownLayout("the prompt is not text alone")
    return words[3:-1]


def _read_cells(cursor: _Cursor, count: int) -> NDArray[np.intp]:
    positions, sequences, _ = np.frombuffer(cursor.take(count * 12), "<i4").reshape(count, 3).T
    cells = np.argsort(positions, kind="stable")
    if (sequences != 1).any() or (positions[cells] != np.arange(count)).any():
        raise UnknownLayout("the cells are not positions 0 to N-1")
    return cells


def _read_plane(cursor: _Cursor, count: int, *, transposed: bool) -> tuple[Plane, int]:
    if transposed:
        ggml_type, element_bytes, width = cursor.unpack("iII")
        plane = Plane(ggml_type, element_bytes * width, element_bytes)
    else:
        plane = Plane(*cursor.unpack("iQ"))
    if not plane.row_bytes or plane.element_bytes not in (0, 1, 2, 4):
        raise UnknownLayout("not a plane")
    return plane, cursor.skip(count * plane.row_bytes)


def file_size(layout: Layout, count: int) -> int:
    header = 12 + (count + (4 if layout.version >= 4 else 0)) * TOKEN_BYTES
    section = 4 + 4 * layout.streams + 12 * count + 8 + 4 * len(layout.rotation)
    return header + section + 12 * len(layout.planes) + count * layout.token_bytes


def write_frame(descriptor: int, layout: Layout, tokens: Tokens) -> SlotFile:
    """Writes all of a slot file but its rows."""
    count = len(tokens)
    words = Tokens.of([-1, 1, count]) + tokens + Tokens.of([0]) if layout.version >= 4 else tokens
    cells = np.zeros((count, 3), "<i4")
    cells[:, 0], cells[:, 1] = np.arange(count), 1
    section = (layout.transposed, layout.layers, *layout.rotation)
    head = [
        struct.pack("<III", MAGIC, layout.version, len(words)),
        words.packed,
        struct.pack("<II", layout.streams, count),
        cells.tobytes(),
        struct.pack(f"<{len(section)}I", *section),
    ]
    _write(descriptor, b"".join(head), 0)
    at, offsets = sum(map(len, head)), []
    for plane in layout.planes:
        if plane.element_bytes:
            label = struct.pack("<iII", plane.ggml_type, plane.element_bytes, plane.row_bytes // plane.element_bytes)
        else:
            label = struct.pack("<iQ", plane.ggml_type, plane.row_bytes)
        _write(descriptor, label, at)
        offsets.append(at + len(label))
        at += len(label) + count * plane.row_bytes
    _write(descriptor, bytes(4 * (layout.streams - 1)), at)
    os.ftruncate(descriptor, file_size(layout, count))
    return SlotFile(layout, tokens, tuple(offsets), np.arange(count))
