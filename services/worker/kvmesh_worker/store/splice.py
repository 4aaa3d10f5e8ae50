"""Moves state between slot files and chunk files, in small parts, so that memory stays small. Blocking."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from kvmesh.prefix import CHUNK_TOKENS
from kvmesh_worker.slot_file.frame import Frame
from kvmesh_worker.slot_file.layout import Layout, Rows, SlotFile, State, read_at, write_at
from kvmesh_worker.store.chunk import Chunk, Kind
from kvmesh_worker.store.files import ChunkWriter, read_payload
from kvmesh_worker.store.tree import Match, Piece

_RAW_BYTES = 1 << 20

# Writes a part of the file with that descriptor, through the buffer.
_Step = Callable[[int, bytearray], None]


def _blocks(window: Rows | None) -> list[tuple[int, int]]:
    starts = range(window.first, window.end, CHUNK_TOKENS) if window else ()
    return [(start, min(start + CHUNK_TOKENS, window.end)) for start in starts if window]


def _slices(state: State) -> list[tuple[int, int]]:
    return [(at, min(_RAW_BYTES, state.size - at)) for at in range(0, state.size, _RAW_BYTES)]


def _payload(descriptor: int, file: SlotFile, chunk: Chunk) -> Iterator[bytes]:
    if chunk.kind == Kind.ROWS:
        yield from file.rows.read(descriptor, chunk.first, chunk.end) if file.rows else ()
        return
    state = next(state for state in reversed(file.states) if state.position == chunk.end)
    for block in _blocks(state.window):
        yield from state.window.read(descriptor, *block) if state.window else ()
    for at, size in _slices(state):
        yield read_at(descriptor, state.offset + at, size)


def cut(source: Path, slot_file: SlotFile, writer: ChunkWriter) -> None:
    with source.open("rb", buffering=0) as file:
        writer.write_payload(_payload(file.fileno(), slot_file, writer.chunk))


class Assembly:
    """Makes `target` the slot file that `frame` describes, with the matched state. Threads can share the work."""

    def __init__(self, folder: Path, match: Match, layout: Layout, frame: Frame, target: Path) -> None:
        self._target = target
        planes = [plane for section in (layout.full, layout.window) if section for plane in section.planes]
        self._buffer_bytes = max([_RAW_BYTES, *(CHUNK_TOKENS * plane.row_bytes for plane in planes)])
        self._steps: deque[_Step] = deque([lambda descriptor, _: frame.write(descriptor)])
        if match.checkpoint:
            self._steps += (partial(_write_state, folder, match.checkpoint, state) for state in frame.states)
        if frame.rows:
            self._steps += (partial(_write_rows, folder, piece, frame.rows) for piece in match.pieces)

    def run(self) -> None:
        buffer = bytearray(self._buffer_bytes)
        try:
            with self._target.open("r+b", buffering=0) as file:
                while step := self._take():
                    step(file.fileno(), buffer)
        finally:
            self.stop()

    def _take(self) -> _Step | None:
        try:
            return self._steps.popleft()
        except IndexError:
            return None

    def stop(self) -> None:
        self._steps.clear()


def _write_rows(folder: Path, piece: Piece, rows: Rows, descriptor: int, buffer: bytearray) -> None:
    chunk, sizes = piece.chunk, [plane.row_bytes for plane in rows.section.planes]
    parts = read_payload(folder, chunk, (size * (chunk.end - chunk.first) for size in sizes), buffer)
    for index, part in enumerate(parts):
        rows.write(descriptor, index, chunk.first, part[: (piece.stop - chunk.first) * sizes[index]])


def _write_state(folder: Path, checkpoint: Chunk, state: State, descriptor: int, buffer: bytearray) -> None:
    window = state.window
    planes = list(enumerate(window.section.planes)) if window else []
    # Each part as (plane, position, size); the bytes that are kept as they are follow as (None, offset, size).
    parts: list[tuple[int | None, int, int]] = [
        (index, start, (stop - start) * plane.row_bytes) for start, stop in _blocks(window) for index, plane in planes
    ]
    parts += [(None, state.offset + at, size) for at, size in _slices(state)]
    payload = read_payload(folder, checkpoint, (size for *_, size in parts), buffer)
    # Strict, so that the payload is read to its end, where it is verified.
    for (index, at, _), data in zip(parts, payload, strict=True):
        if window and index is not None:
            window.write(descriptor, index, at, data)
        else:
            write_at(descriptor, at, data)
