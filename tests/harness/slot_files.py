"""Writes slot files byte by byte, as llama.cpp does and independently of the code under test."""

import hashlib
import struct
from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    version: int = 4
    streams: int = 1
    transposed: bool = False
    # Bytes in a row of each layer's K, and of its V.
    rows: tuple = ((8, 8),)
    full: bool = True
    # Tokens in a sliding window, and bytes of recurrent state.
    window: int = 0
    recurrent: int = 0


def row(plane, prefix, size):
    """Like a real row, it depends on all the tokens up to its own."""
    return hashlib.shake_128(prefix + bytes([plane])).digest(size)


def slot_file(shape, tokens, order=None, stream=0):
    prefixes, state = [], hashlib.md5()
    for token in tokens:
        state.update(struct.pack("<i", token))
        prefixes.append(state.digest())
    words = [-1, 1, len(tokens), *tokens, 0] if shape.version == 4 else tokens
    out = struct.pack(f"<III{len(words)}i", 0x67677371, shape.version, len(words), *words)
    if shape.full:
        out += attention(shape, prefixes, range(len(tokens)) if order is None else order, stream, 0)
    if shape.window:
        out += attention(shape, prefixes, range(len(tokens))[-shape.window :], stream, 100)
    if shape.recurrent:
        out += struct.pack("<IiIIIiQ", 1, len(tokens) - 1, 0, 0, 1, 0, shape.recurrent)
        out += row(200, prefixes[-1], shape.recurrent)
    return out


def attention(shape, prefixes, order, stream, first_plane):
    out = struct.pack("<I", shape.streams) + bytes(4 * stream) + struct.pack("<I", len(order))
    out += b"".join(struct.pack("<iIi", position, 1, stream) for position in order)
    out += struct.pack("<II", shape.transposed, len(shape.rows)) + (bytes(8) if shape.version == 4 else b"")
    for plane, size in enumerate([k for k, _ in shape.rows] + [v for _, v in shape.rows]):
        rows = [row(first_plane + plane, prefixes[position], size) for position in order]
        if shape.transposed and plane >= len(shape.rows):
            out += struct.pack("<iII", 1, 2, size // 2)
            out += b"".join(each[at : at + 2] for at in range(0, size, 2) for each in rows)
        else:
            out += struct.pack("<iQ", 1, size) + b"".join(rows)
    return out + bytes(4 * (shape.streams - stream - 1))
