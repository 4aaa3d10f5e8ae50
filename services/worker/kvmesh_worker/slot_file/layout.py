"""The parts of a slot file, and reading and writing their rows."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kvmesh.prefix import Tokens

MAGIC = 0x67677371
VERSIONS = (2, 4)
CHECKPOINT_TRAILER = b"SCKP"
DRAFT_TRAILER = b"SDFT"
# Begins the state inside a checkpoint trailer.
STATE_MAGIC = 0xAF143CD8


class UnknownLayout(Exception):
    """The file is incomplete, or not in a form that we know."""


@dataclass(frozen=True)
class Plane:
    """The K or the V of one layer, with a row for each token; or one row of a layer's recurrent state."""

    ggml_type: int
    row_bytes: int
    # If not 0 the file holds the plane transposed, in elements of this size.
    element_bytes: int = 0


@dataclass(frozen=True)
class Attention:
    streams: int
    layers: int
    transposed: bool
    # The sizes of the K and V rotations, which only format 4 records.
    rotation: tuple[int, ...]
    # Each layer's K, then each layer's V. Latent attention has no V.
    planes: tuple[Plane, ...]
    # Further words in each cell: x and y, and in format 4 the token. For text, x and y are the position or 0.
    extension: int = 0
    planar: bool = False

    @property
    def token_bytes(self) -> int:
        return sum(plane.row_bytes for plane in self.planes)

    def cells(self, first: int, tokens: Tokens) -> NDArray[np.int32]:
        """The records of the cells that hold `tokens` from position `first` on, without their sequence ids."""
        positions = np.arange(first, first + len(tokens))
        extension = (positions * self.planar, positions * self.planar, np.frombuffer(tokens.packed, "<i4"))
        return np.column_stack((positions, np.ones_like(positions), *extension[: self.extension])).astype("<i4")


@dataclass(frozen=True)
class Layout:
    """A layout with none of the three parts is opaque: its files are kept whole."""

    version: int
    full: Attention | None = None
    window: Attention | None = None
    recurrent_bytes: int = 0

    @property
    def opaque(self) -> bool:
        return not (self.full or self.recurrent_bytes)

    @property
    def rewinds(self) -> bool:
        """Whether the state can be cut at any token."""
        return bool(self.full and not (self.window or self.recurrent_bytes))

    @property
    def token_bytes(self) -> int:
        return self.full.token_bytes if self.full else 0


@dataclass(frozen=True, eq=False)
class Rows:
    """An attention section in a file, with one cell for each position from `first` on."""

    section: Attention
    first: int
    # Where each plane's rows begin.
    offsets: tuple[int, ...]
    # For each position, the cell that holds it.
    cells: NDArray[np.intp]

    @property
    def end(self) -> int:
        return self.first + len(self.cells)

    def _runs(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Positions `start` to `stop` as (first cell, count) of neighbouring cells."""
        cells = self.cells[start - self.first : stop - self.first]
        edges = [0, *(np.flatnonzero(np.diff(cells) != 1) + 1).tolist(), len(cells)]
        return [(int(cells[low]), high - low) for low, high in pairwise(edges)]

    def read(self, descriptor: int, start: int, stop: int) -> Iterator[bytes]:
        """Each plane's rows for those positions, in position order and not transposed."""
        runs = self._runs(start, stop)
        for plane, offset in zip(self.section.planes, self.offsets, strict=True):
            unit = plane.element_bytes or plane.row_bytes
            lanes = plane.row_bytes // unit
            data = b"".join(
                read_at(descriptor, offset + (lane * len(self.cells) + cell) * unit, count * unit)
                for lane in range(lanes)
                for cell, count in runs
            )
            yield _transpose(data, lanes, unit) if plane.element_bytes else data

    def write(self, descriptor: int, index: int, start: int, rows: memoryview) -> None:
        """Writes plane `index` from position `start` on, into a file whose cells are in position order."""
        plane, offset, cell = self.section.planes[index], self.offsets[index], start - self.first
        if not plane.element_bytes:
            write_at(descriptor, offset + cell * plane.row_bytes, rows)
            return
        unit, count = plane.element_bytes, len(rows) // plane.row_bytes
        lanes = memoryview(_transpose(rows, count, unit))
        for lane, at in enumerate(range(0, len(lanes), count * unit)):
            write_at(descriptor, offset + (lane * len(self.cells) + cell) * unit, lanes[at : at + count * unit])


@dataclass(frozen=True, eq=False)
class State:
    """What cannot be cut by token, as it was after `position` tokens."""

    position: int
    window: Rows | None = None
    # Bytes that are kept as they are: the recurrent section after its cell, or all of an opaque file.
    offset: int = 0
    size: int = 0
    # The recurrent rows among them, each with its offset.
    records: tuple[tuple[Plane, int], ...] = ()

    @property
    def payload_bytes(self) -> int:
        return self.size + (len(self.window.cells) * self.window.section.token_bytes if self.window else 0)


@dataclass(frozen=True, eq=False)
class SlotFile:
    layout: Layout
    tokens: Tokens
    rows: Rows | None
    # The engine's own earlier checkpoints, and last the final state. Empty if the layout rewinds.
    states: tuple[State, ...] = ()


def _transpose(data: bytes | memoryview, rows: int, unit: int) -> bytes:
    return np.frombuffer(data, f"u{unit}").reshape(rows, -1).T.tobytes()


def read_at(descriptor: int, offset: int, size: int) -> bytes:
    if len(data := os.pread(descriptor, size, offset)) != size:
        raise UnknownLayout("the file ends early")
    return data


def write_at(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    if os.pwrite(descriptor, data, offset) != len(data):
        raise OSError("the slot file was cut short")
