"""Token sequences, and the chained names under which their chunks are known to the whole fleet."""

import struct
from functools import lru_cache
from itertools import accumulate

from blake3 import blake3

CHUNK_TOKENS = 256
NAME_BYTES = 16
TOKEN_BYTES = 4
FAMILY_BYTES = 4

Name = bytes


class Tokens:
    """An immutable sequence of token ids, packed as little-endian int32 so that it hashes and travels as it is."""

    __slots__ = ("packed",)

    def __init__(self, packed: bytes = b"") -> None:
        self.packed = packed

    @classmethod
    def of(cls, ids: list[int]) -> Tokens:
        return cls(struct.pack(f"<{len(ids)}i", *ids))

    def ids(self) -> list[int]:
        return list(struct.unpack(f"<{len(self)}i", self.packed))

    def __len__(self) -> int:
        return len(self.packed) // TOKEN_BYTES

    def __getitem__(self, span: slice) -> Tokens:
        start, stop, _ = span.indices(len(self))
        return Tokens(self.packed[start * TOKEN_BYTES : stop * TOKEN_BYTES])

    def __add__(self, other: Tokens) -> Tokens:
        return Tokens(self.packed + other.packed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokens) and self.packed == other.packed

    def __hash__(self) -> int:
        return hash(self.packed)

    def __repr__(self) -> str:
        # Tokens reveal a prompt, so they stay out of logs and tracebacks.
        return f"<{len(self)} tokens>"

    def shared_with(self, other: Tokens) -> int:
        """The length of the longest common prefix."""
        return common_prefix(self.packed, other.packed) // TOKEN_BYTES


def common_prefix(first: bytes, second: bytes) -> int:
    # Bisection keeps the comparing in memcmp.
    low, high = 0, min(len(first), len(second))
    view = memoryview(second)
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(view[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def digest(*parts: bytes) -> Name:
    """A name for a list of byte strings; lengths are hashed too, so that moving a boundary changes it."""
    hasher = blake3()
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return hasher.digest(NAME_BYTES)


def rewinds(namespace: Name) -> bool:
    """Whether state in this namespace can be cut at any token. Other state is usable only at a checkpoint."""
    return namespace[:1] == b"\0"


def scoped(namespace: Name, tenant: bytes, salt: bytes) -> Name:
    """The root of one tenant's chunks. It begins as the engine's namespace does, which shows who can use them."""
    if not (tenant or salt):
        return namespace
    return namespace[:FAMILY_BYTES] + digest(namespace, tenant, salt)[FAMILY_BYTES:]


def chunk_name(parent: Name, tokens: Tokens) -> Name:
    return blake3(parent + tokens.packed).digest(NAME_BYTES)


@lru_cache(maxsize=32)
def chunk_names(namespace: Name, tokens: Tokens) -> tuple[Name, ...]:
    """The names of the whole chunks of `tokens`, root first."""
    blocks = (tokens[end - CHUNK_TOKENS : end] for end in range(CHUNK_TOKENS, len(tokens) + 1, CHUNK_TOKENS))
    return tuple(accumulate(blocks, chunk_name, initial=namespace))[1:]
