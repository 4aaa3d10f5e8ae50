"""Reads a GGUF's metadata and tensor sizes. The gguf package takes seconds over a large vocabulary; this skips it."""

import mmap
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from kvmesh.errors import SetupError

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# Arrays with a value for each layer are kept; longer ones are vocabularies.
_LONGEST_KEPT_ARRAY = 1024


@dataclass(frozen=True)
class GgufHeader:
    # A long array is a `range` of its length.
    metadata: Mapping[str, Any]
    # The bytes of each.
    tensors: Mapping[str, int]

    def value(self, key: str) -> Any:
        """A value of the model's own architecture, or None."""
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}")

    def number(self, key: str) -> int:
        value = self.value(key) or 0
        return int(max(value) if isinstance(value, list) else value)

    def has_tensor(self, name: str) -> bool:
        return name in self.tensors


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = 0

    def unpack(self, fields: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{fields}", self._data, self._at)
        self._at += struct.calcsize(f"<{fields}")
        return values

    def string(self) -> str:
        text: bytes = self.unpack(f"{self.unpack('Q')[0]}s")[0]
        return text.decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.unpack(_SCALARS[kind])[0]
        kind, count = self.unpack("IQ")
        if count <= _LONGEST_KEPT_ARRAY:
            return [self.value(kind) for _ in range(count)]
        if kind == _STRING:
            for _ in range(count):
                self._at += 8 + _LENGTH.unpack_from(self._data, self._at)[0]
        else:
            self._at += count * struct.calcsize(_SCALARS[kind])
        return range(count)

    def tensor_sizes(self, count: int, alignment: int) -> dict[str, int]:
        """From the gaps between offsets, which needs no table of quantization types."""
        entries = [(self.string(), self.unpack(f"{self.unpack('I')[0]}QIQ")[-1]) for _ in range(count)]
        entries.sort(key=lambda entry: entry[1])
        end = len(self._data) - self._at - -self._at % alignment
        return {name: max(0, stop - start) for (name, start), (_, stop) in pairwise([*entries, ("", end)])}


def read_header(path: Path) -> GgufHeader:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise SetupError(f"{path} is not a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            reader = _Reader(data)
            try:
                *_, tensors, entries = reader.unpack("4sIQQ")
                metadata = {reader.string(): reader.value(reader.unpack("I")[0]) for _ in range(entries)}
                return GgufHeader(metadata, reader.tensor_sizes(tensors, metadata.get("general.alignment") or 32))
            except (struct.error, KeyError, OverflowError, TypeError, RecursionError) as error:
                raise SetupError(f"{path} is a damaged or incomplete GGUF file") from error


def shard_paths(first: Path) -> list[Path]:
    split = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", first.name)
    if not split:
        return [first]
    paths = [first.with_name(f"{split[1]}-{n:05}-of-{split[2]}.gguf") for n in range(1, int(split[2]) + 1)]
    if missing := [path for path in paths if not path.exists()]:
        raise SetupError(f"the model's shard {missing[0]} is missing")
    return paths
