"""A chunk, and the header of its file in format 1 (docs/store.md)."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from kvmesh.prefix import CHUNK_TOKENS, NAME_BYTES, TOKEN_BYTES, Name, Tokens, chunk_name, digest

FORMAT = 1
CHECKSUM_BYTES = 16
_MAGIC = b"KVMC"
_DISK_BLOCK = 4096
_NO_BASE = bytes(NAME_BYTES)
_HEADER = struct.Struct("<4sHH16s16s16sIIIIQ")
MAX_HEADER_BYTES = _HEADER.size + CHUNK_TOKENS * TOKEN_BYTES


class DamagedChunk(Exception):
    def __init__(self, reason: str, name: Name = b"") -> None:
        super().__init__(reason)
        self.name = name


class Kind(IntEnum):
    ROWS = 0
    # State that cannot be cut, as it is after the chunk's last token. All of its rows are in its base.
    CHECKPOINT = 1
    # A checkpoint where prompts fork, which is not thinned out.
    ANCHOR = 2


@dataclass(frozen=True)
class Chunk:
    """Up to 256 tokens from position `start`, a multiple of 256, and their rows.

    Where two prompts fork inside a chunk, the later one takes the rows of its first `shared` tokens from its
    sibling `base`, so that they exist once.
    """

    namespace: Name
    # The chunk before this one, or the namespace.
    parent: Name
    start: int
    tokens: Tokens
    # Where the prompt ended, and the reply began, in the sequence that this chunk was cut from.
    prompt_end: int
    payload_bytes: int
    base: Name | None = None
    shared: int = 0
    kind: Kind = Kind.ROWS

    @cached_property
    def name(self) -> Name:
        name = chunk_name(self.parent, self.tokens)
        return name if self.kind == Kind.ROWS else digest(b"checkpoint", name)

    @property
    def first(self) -> int:
        """The position of the first row in this chunk's own file."""
        return self.start + self.shared

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def whole(self) -> bool:
        return self.kind == Kind.ROWS and len(self.tokens) == CHUNK_TOKENS

    @property
    def dependency(self) -> Name:
        return self.base or self.parent

    @property
    def file_bytes(self) -> int:
        return _HEADER.size + len(self.tokens.packed) + self.payload_bytes + CHECKSUM_BYTES

    @property
    def disk_bytes(self) -> int:
        return -(-self.file_bytes // _DISK_BLOCK) * _DISK_BLOCK

    def header(self) -> bytes:
        names = (self.namespace, self.parent, self.base or _NO_BASE)
        counts = (self.start, len(self.tokens), self.shared, self.prompt_end, self.payload_bytes)
        return _HEADER.pack(_MAGIC, FORMAT, self.kind, *names, *counts) + self.tokens.packed

    @classmethod
    def from_header(cls, data: bytes) -> Chunk:
        """`data` is the beginning of a file."""
        if len(data) < _HEADER.size:
            raise DamagedChunk("no header")
        magic, version, kind, namespace, parent, base, start, count, shared, prompt_end, size = _HEADER.unpack_from(
            data
        )
        tokens = Tokens(data[_HEADER.size : _HEADER.size + count * TOKEN_BYTES])
        if (magic, version) != (_MAGIC, FORMAT) or kind > max(Kind) or not 0 < count == len(tokens) <= CHUNK_TOKENS:
            raise DamagedChunk("bad header")
        if (base == _NO_BASE) != (shared == 0) or shared > count or (shared == count) == (kind == Kind.ROWS):
            raise DamagedChunk("bad base")
        return cls(namespace, parent, start, tokens, prompt_end, size, base if shared else None, shared, Kind(kind))
