"""A few numbers that stand for a slot file's rows, and that stay close when the rows differ only by rounding."""

from contextlib import suppress
from typing import TypeVar

import numpy as np
from blake3 import blake3

from kvmesh_worker.slot_file.layout import SlotFile, read_at

T = TypeVar("T")

_WIDTH = 64
_PLANES = 6
# The two builds that we test on, and flash attention on or off, stay well below this (docs/models.md).
_ROUNDING = 0.2


def sketch(descriptor: int, file: SlotFile) -> bytes:
    """Random sums of the values of some planes. They keep the distances between planes roughly as they are."""
    import gguf

    state = file.states[-1] if file.states else None
    samples: list[tuple[int, bytes]] = []
    for rows in filter(None, (file.rows, state.window if state else None)):
        # Late positions show RoPE settings best.
        late = rows.read(descriptor, max(rows.first, rows.end - 16), rows.end)
        samples += _spread([(plane.ggml_type, each) for plane, each in zip(rows.section.planes, late, strict=True)])
    for plane, offset in _spread([record for record in state.records if record[0].row_bytes] if state else []):
        samples.append((plane.ggml_type, read_at(descriptor, offset, plane.row_bytes)))
    sums = []
    for ggml_type, data in samples:
        # A type that is newer than the gguf package is left out.
        with suppress(ValueError, NotImplementedError):
            values = gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType(ggml_type)).ravel()
            signs = np.frombuffer(blake3().digest(len(values)), np.int8) >= 0
            sums.append(np.bincount(np.arange(len(values)) % _WIDTH, np.where(signs, values, -values), _WIDTH))
    return np.array(sums, "<f4").tobytes()


def _spread(items: list[T]) -> list[T]:
    return (
        [items[at] for at in sorted({n * (len(items) - 1) // (_PLANES - 1) for n in range(_PLANES)})] if items else []
    )


def distance(first: bytes, second: bytes) -> float:
    """The largest difference in any plane, as a share of that plane's size."""
    if len(first) != len(second) or len(first) % (4 * _WIDTH):
        return float("inf")
    one, other = (np.frombuffer(each, "<f4").reshape(-1, _WIDTH) for each in (first, second))
    return float(np.max(np.linalg.norm(one - other, axis=1) / (np.linalg.norm(one, axis=1) + 1e-9), initial=0))


def agree(first: bytes, second: bytes) -> bool:
    return first == second or distance(first, second) < _ROUNDING
