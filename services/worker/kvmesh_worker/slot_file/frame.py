"""Writes all of a slot file but its state, in the form that one engine expects."""

import os
import struct

import numpy as np

from kvmesh.prefix import Tokens
from kvmesh_worker.slot_file.layout import (
    CHECKPOINT_TRAILER,
    MAGIC,
    STATE_MAGIC,
    Attention,
    Layout,
    Rows,
    State,
    write_at,
)


class Frame:
    """The file for `tokens`, with a checkpoint of `payload_bytes` if the layout needs one."""

    def __init__(self, layout: Layout, tokens: Tokens, payload_bytes: int = 0) -> None:
        self.size = 0
        self.rows: Rows | None = None
        # The places that the checkpoint is written to.
        self.states: list[State] = []
        self._tokens = tokens
        self._labels: list[tuple[int, bytes]] = []
        if layout.opaque:
            self.size, self.states = payload_bytes, [State(len(tokens), size=payload_bytes)]
            return
        words = Tokens.of([-1, 1, len(tokens)]) + tokens + Tokens.of([0]) if layout.version >= 4 else tokens
        self._add(struct.pack("<III", MAGIC, layout.version, len(words)) + words.packed)
        if layout.full:
            self.rows = self._attention(layout.full, 0)
        if layout.rewinds:
            return
        window_bytes = layout.window.token_bytes if layout.window else 0
        first = len(tokens) - (payload_bytes - layout.recurrent_bytes) // window_bytes if window_bytes else 0
        self._state(layout, first)
        # Format 4 engines reuse a state that is shorter than its window only from a checkpoint of their own.
        if layout.window and layout.version >= 4 and first == 0:
            self._trailer(layout)

    def _add(self, label: bytes) -> None:
        self._labels.append((self.size, label))
        self.size += len(label)

    def _attention(self, section: Attention, first: int) -> Rows:
        count, offsets = len(self._tokens) - first, []
        cells = np.column_stack((section.cells(first, self._tokens[first:]), np.zeros(count, "<i4")))
        self._add(struct.pack("<II", section.streams, count) + cells.tobytes())
        self._add(struct.pack(f"<{2 + len(section.rotation)}I", section.transposed, section.layers, *section.rotation))
        for plane in section.planes:
            if unit := plane.element_bytes:
                self._add(struct.pack("<iII", plane.ggml_type, unit, plane.row_bytes // unit))
            else:
                self._add(struct.pack("<iQ", plane.ggml_type, plane.row_bytes))
            offsets.append(self.size)
            self.size += count * plane.row_bytes
        self._add(bytes(4 * (section.streams - 1)))
        return Rows(section, first, tuple(offsets), np.arange(count))

    def _state(self, layout: Layout, first: int) -> None:
        window = self._attention(layout.window, first) if layout.window else None
        if layout.recurrent_bytes:
            self._add(struct.pack("<IiI", 1, len(self._tokens) - 1, 0))
        self.states.append(State(len(self._tokens), window, self.size, layout.recurrent_bytes))
        self.size += layout.recurrent_bytes

    def _trailer(self, layout: Layout) -> None:
        count = len(self._tokens)
        self._add(struct.pack("<4sIIqii", CHECKPOINT_TRAILER, 1, 1, count, 0, count - 1))
        start = self.size
        self._add(struct.pack("<QIi", 0, STATE_MAGIC, 0))
        self._state(layout, 0)
        self._labels.append((start, struct.pack("<Q", self.size - start - 8)))
        self._add(bytes(16))

    def write(self, descriptor: int) -> None:
        os.ftruncate(descriptor, self.size)
        for offset, label in self._labels:
            write_at(descriptor, offset, label)
