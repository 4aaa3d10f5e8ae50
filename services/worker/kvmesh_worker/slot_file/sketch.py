"""A few numbers that stand for a slot file's rows, and that stay close when the rows differ only by rounding."""

from contextlib import suppress

import numpy as np
from blake3 import blake3

from kvmesh_worker.slot_file.layout import SlotFile, read_at

_WIDTH = 64
_PLANES = 6
# What rounding can explain, in types of at least 8 bits and in narrower ones (calibrated in docs/models.md).
_ROUNDING, _COARSE_ROUNDING = 0.15, 0.4


def sketch(descriptor: int, file: SlotFile) -> bytes:
    """For each of some planes, its tolerance and random sums of its values, which roughly keep distances."""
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
            tolerance = _ROUNDING if len(data) >= len(values) else _COARSE_ROUNDING
            sums.append(
                [tolerance, *np.bincount(np.arange(len(values)) % _WIDTH, np.where(signs, values, -values), _WIDTH)]
            )
    return np.array(sums, "<f4").tobytes()


def _spread[T](items: list[T]) -> list[T]:
    return (
        [items[at] for at in sorted({n * (len(items) - 1) // (_PLANES - 1) for n in range(_PLANES)})] if items else []
    )


def agree(first: bytes, second: bytes) -> bool:
    """Whether no plane differs by more than rounding, as a share of its size."""
    if first == second or len(first) != len(second):
        return first == second
    one, other = (np.frombuffer(each, "<f4").reshape(-1, 1 + _WIDTH) for each in (first, second))
    difference, size = (np.linalg.norm(sums[:, 1:], axis=1) for sums in (one - other, one))
    return bool(np.all(difference <= one[:, 0] * size))
