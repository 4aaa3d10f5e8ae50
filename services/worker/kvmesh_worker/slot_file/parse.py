"""Finds a slot file's parts. Nothing says which it has, so each reading is tried until one fits every byte."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from kvmesh.prefix import TOKEN_BYTES, Tokens
from kvmesh_worker.slot_file.layout import (
    CHECKPOINT_TRAILER,
    DRAFT_TRAILER,
    MAGIC,
    VERSIONS,
    Attention,
    Layout,
    Plane,
    Rows,
    SlotFile,
    State,
    UnknownLayout,
    read_at,
)

_MOST_TYPES = 256


@dataclass
class _Cursor:
    descriptor: int
    at: int
    end: int

    def skip(self, count: int) -> int:
        if count > self.end - self.at:
            raise UnknownLayout("the file ends early")
        self.at += count
        return self.at - count

    def take(self, count: int) -> bytes:
        return read_at(self.descriptor, self.skip(count), count)

    def unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{fields}", self.take(struct.calcsize(f"<{fields}")))

    def next_is(self, *marks: bytes) -> bool:
        return os.pread(self.descriptor, min(4, self.end - self.at), self.at) in marks

    def blob(self) -> _Cursor:
        start = self.skip(self.unpack("Q")[0])
        return _Cursor(self.descriptor, start, self.at)


def _start(descriptor: int) -> tuple[_Cursor, int]:
    cursor = _Cursor(descriptor, 0, os.fstat(descriptor).st_size)
    magic, version = cursor.unpack("II")
    if magic != MAGIC:
        raise UnknownLayout("not a slot file")
    return cursor, version


def read_version(descriptor: int) -> int:
    return _start(descriptor)[1]


def read_tokens(descriptor: int) -> Tokens:
    return _tokens(_start(descriptor)[0])


def _tokens(cursor: _Cursor) -> Tokens:
    words = Tokens(cursor.take(cursor.unpack("I")[0] * TOKEN_BYTES))
    if words[:1].ids() != [-1]:
        return words
    if words[1:3].ids() != [1, len(words) - 4] or words[-1:].ids() != [0]:
        raise UnknownLayout("the prompt is not text alone")
    return words[3:-1]


def parse(descriptor: int) -> SlotFile:
    """Accounts for every byte, and checks that full attention has exactly one cell for each token."""
    cursor, version = _start(descriptor)
    if version not in VERSIONS:
        raise UnknownLayout(f"slot file format {version}")
    tokens = _tokens(cursor)
    for rows, rest in (*_attention(cursor, version, tokens), (None, cursor)):
        for state, trailers in _state(rest, version, tokens) if rows is None or rows.first == 0 else ():
            window = state.window.section if state.window else None
            layout = Layout(version, rows.section if rows else None, window, state.size)
            with suppress(UnknownLayout):
                earlier = _trailers(trailers, layout, tokens)
                if not layout.opaque and (rows or not window):
                    return SlotFile(layout, tokens, rows, () if layout.rewinds else (*earlier, state))
    raise UnknownLayout("its sections are not of a kind that we know")


def parse_opaque(descriptor: int, layout: Layout, tokens: Tokens) -> SlotFile:
    return SlotFile(layout, tokens, None, (State(len(tokens), size=os.fstat(descriptor).st_size),))


def _attention(start: _Cursor, version: int, tokens: Tokens) -> Iterator[tuple[Rows, _Cursor]]:
    """Each way to read an attention section that ends with the last of `tokens`."""
    for extension, has_values in product((0, 3 if version >= 4 else 2), (True, False)):
        with suppress(UnknownLayout):
            cursor = replace(start)
            yield _read_attention(cursor, version, tokens, extension, has_values), cursor


def _read_attention(cursor: _Cursor, version: int, tokens: Tokens, extension: int, has_values: bool) -> Rows:
    (streams,) = cursor.unpack("I")
    empty = 0
    while (count := cursor.unpack("I")[0]) == 0 and empty < min(streams, 1024):
        empty += 1
    if empty >= streams or not 0 < count <= len(tokens):
        raise UnknownLayout("the cells do not match the tokens")
    records = np.frombuffer(cursor.take(count * 4 * (3 + extension)), "<i4").reshape(count, -1)
    cells, first = np.argsort(records[:, 0], kind="stable"), len(tokens) - count
    transposed, layers = cursor.unpack("II")
    rotation = cursor.unpack("II") if version >= 4 else ()
    planar = bool(extension and records[:, 2].any())
    section = Attention(streams, layers, bool(transposed), rotation, (), extension, planar)
    if transposed > 1 or not np.array_equal(records[cells, :-1], section.cells(first, tokens[first:])):
        raise UnknownLayout("the cells are not those of the tokens")
    found = [_plane(cursor, count, index >= layers and transposed) for index in range(layers * (1 + has_values))]
    if any(cursor.take(4 * (streams - empty - 1))):
        raise UnknownLayout("more than one stream has cells")
    return Rows(replace(section, planes=tuple(plane for plane, _ in found)), first, tuple(at for _, at in found), cells)


def _plane(cursor: _Cursor, count: int, transposed: bool) -> tuple[Plane, int]:
    if transposed:
        ggml_type, element_bytes, width = cursor.unpack("iII")
        plane = Plane(ggml_type, element_bytes * width, element_bytes)
    else:
        plane = Plane(*cursor.unpack("iQ"))
    if not (0 <= plane.ggml_type < _MOST_TYPES and plane.element_bytes in ((1, 2, 4) if transposed else (0,))):
        raise UnknownLayout("not a plane")
    if not plane.row_bytes and count > 1:
        raise UnknownLayout("an empty plane")
    return plane, cursor.skip(count * plane.row_bytes)


def _state(start: _Cursor, version: int, tokens: Tokens) -> Iterator[tuple[State, _Cursor]]:
    """Each way to read a sliding window, a recurrent section, both or neither."""
    for window, cursor in (*_attention(start, version, tokens), (None, start)):
        with suppress(UnknownLayout):
            after = replace(cursor)
            yield _read_recurrent(after, State(len(tokens), window)), after
        yield State(len(tokens), window), replace(cursor)


def _read_recurrent(cursor: _Cursor, state: State) -> State:
    if cursor.unpack("IiI") != (1, state.position - 1, 0):
        raise UnknownLayout("not a recurrent section")
    offset, records = cursor.at, []
    if cursor.unpack("II")[0]:
        raise UnknownLayout("transposed recurrent state")
    while not cursor.next_is(b"", CHECKPOINT_TRAILER, DRAFT_TRAILER):
        # Format 4 may add a row without a type, whose size is far larger than any type's number.
        if replace(cursor).unpack("I")[0] < _MOST_TYPES:
            records.append(_plane(cursor, 1, False))
        else:
            cursor.blob()
    return replace(state, offset=offset, size=cursor.at - offset, records=tuple(records))


def _trailers(cursor: _Cursor, layout: Layout, tokens: Tokens) -> list[State]:
    """The engine's own checkpoints, as far as they have the file's layout."""
    states = []
    if cursor.next_is(CHECKPOINT_TRAILER):
        for _ in range(cursor.unpack("4sII")[2]):
            position = cursor.unpack("qii")[0]
            target, _, _ = cursor.blob(), cursor.blob(), cursor.blob()
            target.skip(8)
            states += [
                state
                for state, rest in _state(target, layout.version, tokens[: max(0, position)])
                if (state.position, rest.at, state.size) == (position, rest.end, layout.recurrent_bytes)
                and (state.window.section if state.window else None) == layout.window
            ][:1]
    # A draft model's state only makes its guesses better, so it is left behind.
    if cursor.next_is(DRAFT_TRAILER):
        cursor.skip(8)
        cursor.blob(), cursor.blob()
    if cursor.at != cursor.end:
        raise UnknownLayout("bytes are left over")
    return states
