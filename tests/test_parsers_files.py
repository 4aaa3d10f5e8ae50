"""Damage at every byte of a slot file of each kind, and of a chunk's file."""

import random
import struct
from contextlib import suppress

import pytest

from harness.slot_files import Shape, slot_file
from kvmesh.prefix import Tokens
from kvmesh_worker.slot_file.frame import Frame
from kvmesh_worker.slot_file.layout import UnknownLayout
from kvmesh_worker.slot_file.parse import parse
from kvmesh_worker.slot_file.sketch import sketch
from kvmesh_worker.store import files
from kvmesh_worker.store.chunk import Chunk, DamagedChunk, Kind

TOKENS = [5, 6, 7]


def damaged(whole):
    chance = random.Random(1)
    for at, byte in enumerate(whole):
        yield whole[:at]
        for other in {0, byte ^ 1, chance.randrange(256)} - {byte}:
            yield whole[:at] + bytes([other]) + whole[at + 1 :]


def with_trailers(shape):
    """With the engine's own checkpoint after two tokens, and a draft model's state."""
    earlier = slot_file(Shape(full=False, window=shape.window, recurrent=shape.recurrent), TOKENS[:2])[12 + 4 * 6 :]
    checkpoint = struct.pack("<4sIIqiiQ", b"SCKP", 1, 1, 2, 0, 1, 8 + len(earlier)) + bytes(8) + earlier + bytes(16)
    return slot_file(shape, TOKENS) + checkpoint + b"SDFT" + bytes(4 + 16)


SLOT_FILES = {
    "transposed": slot_file(Shape(version=2, streams=2, transposed=True), TOKENS),
    "one token": slot_file(Shape(transposed=True), TOKENS[:1]),
    "window": with_trailers(Shape(window=2)),
    "hybrid": with_trailers(Shape(recurrent=8)),
    "recurrent": slot_file(Shape(version=2, full=False, recurrent=8), TOKENS),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random rows hold NaNs
@pytest.mark.parametrize("whole", SLOT_FILES.values(), ids=SLOT_FILES)
def test_a_damaged_slot_file_is_refused_or_all_that_it_names_can_be_read(whole, tmp_path):
    with (tmp_path / "slot").open("w+b", buffering=0) as file:

        def read(data):
            file.seek(0)
            file.truncate(file.write(data))
            found = parse(file.fileno())
            for rows in filter(None, (found.rows, *(state.window for state in found.states))):
                size = sum(map(len, rows.read(file.fileno(), rows.first, rows.end)))
                assert size == len(rows.cells) * rows.section.token_bytes
            assert all(state.offset + state.size <= len(data) for state in found.states)
            sketch(file.fileno(), found)
            assert Frame(
                found.layout, found.tokens, found.states[-1].payload_bytes if found.states else 0
            ).size <= 2 * len(data)
            return found

        assert len(read(whole).states) == (2 if b"SCKP" in whole else not read(whole).layout.rewinds)
        for data in damaged(whole):
            with suppress(UnknownLayout):
                read(data)


@pytest.mark.parametrize(("shared", "kind"), [(0, Kind.ROWS), (1, Kind.ROWS), (3, Kind.ANCHOR)])
def test_no_damaged_chunk_file_is_ever_read_as_a_chunk(shared, kind, tmp_path):
    chunk = Chunk(b"n" * 16, b"p" * 16, 256, Tokens.of(TOKENS), 257, 6, b"b" * 16 if shared else None, shared, kind)
    writer, path = files.ChunkWriter(tmp_path, chunk), files.chunk_path(tmp_path, chunk.name)
    with writer.drafting():
        writer.write_payload([b"abcdef"])
        writer.commit()
    whole = path.read_bytes()
    assert [found for found, _ in files.scan(tmp_path)] == [chunk]
    for data in damaged(whole):
        path.write_bytes(data)
        for found, _ in files.scan(tmp_path):
            with pytest.raises(DamagedChunk):
                list(files.read_payload(tmp_path, found, [6], bytearray(6)))
        with pytest.raises(DamagedChunk):
            list(files.read_file(tmp_path, chunk, 50))
