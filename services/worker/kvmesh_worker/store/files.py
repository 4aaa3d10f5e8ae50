"""Chunk files: written whole or not at all, and verified whenever they are read. Blocking."""

import errno
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

import xxhash

from kvmesh.prefix import Name
from kvmesh_worker.store.chunk import CHECKSUM_BYTES, MAX_HEADER_BYTES, Chunk, DamagedChunk


def chunk_path(folder: Path, name: Name) -> Path:
    return folder / f"{name.hex()}.chunk"


@contextmanager
def _opened(folder: Path, chunk: Chunk) -> Iterator[FileIO]:
    try:
        with chunk_path(folder, chunk.name).open("rb", buffering=0) as file:
            yield file
    except OSError as error:
        # Other errors, such as too many open files, pass, and must not cost the chunk and all that depends on it.
        if error.errno in (errno.ENOENT, errno.EIO):
            raise DamagedChunk(str(error.strerror), chunk.name) from error
        raise


class _Check:
    """Follows a file's bytes in order, from the header to the checksum."""

    def __init__(self, chunk: Chunk) -> None:
        self.left = chunk.file_bytes
        self.hasher = xxhash.xxh3_128()
        self._checksum = b""

    def update(self, data: bytes) -> None:
        hashed = max(0, self.left - CHECKSUM_BYTES)
        self.hasher.update(memoryview(data)[:hashed])
        self._checksum += data[hashed:]
        self.left -= len(data)

    @property
    def passes(self) -> bool:
        return self._checksum == self.hasher.digest()


class ChunkWriter:
    """Writes a chunk file under a temporary name. Nothing is synced: the checksum finds what a power cut tore."""

    def __init__(self, folder: Path, chunk: Chunk) -> None:
        self.chunk = chunk
        self._path = chunk_path(folder, chunk.name)
        self._draft = self._path.with_suffix(f".{os.urandom(4).hex()}.part")
        self._check = _Check(chunk)

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """Whatever has not been committed by the end is removed."""
        self._file = open(self._draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
        try:
            yield
        finally:
            with suppress(OSError):
                self._file.close()
            self.discard()

    def write(self, data: bytes) -> None:
        if sys.platform == "linux" and self._check.left == self.chunk.file_bytes:
            # Otherwise ext4 books each page by itself, which takes a tenth of a transfer's time.
            with suppress(OSError):
                os.posix_fallocate(self._file.fileno(), 0, self.chunk.file_bytes)
        self._check.update(data)
        self._file.write(data)

    def write_payload(self, parts: Iterable[bytes]) -> None:
        self.write(self.chunk.header())
        for part in parts:
            self.write(part)
        self.write(self._check.hasher.digest())

    def commit(self) -> None:
        self._file.close()
        if not self._check.passes:
            raise DamagedChunk("wrong checksum")
        self._draft.rename(self._path)

    def discard(self) -> None:
        self._draft.unlink(missing_ok=True)


def read_payload(folder: Path, chunk: Chunk, sizes: Iterable[int], buffer: bytearray) -> Iterator[memoryview]:
    """The payload in parts of those sizes, each valid until the next. The checksum is verified after the last."""
    header = chunk.header()
    with _opened(folder, chunk) as file:
        # The header that we expect is hashed, not the file's, so another chunk's file fails the check too.
        hasher = xxhash.xxh3_128(header)
        file.seek(len(header))
        for size in sizes:
            part = memoryview(buffer)[:size]
            if file.readinto(part) != size:
                raise DamagedChunk("the file is cut short", chunk.name)
            hasher.update(part)
            yield part
        if file.read(CHECKSUM_BYTES + 1) != hasher.digest():
            raise DamagedChunk("wrong checksum", chunk.name)


def read_file(folder: Path, chunk: Chunk, part_bytes: int) -> Iterator[bytes]:
    """The whole file in parts. The checksum is verified before the last."""
    with _opened(folder, chunk) as file:
        check = _Check(chunk)
        while check.left:
            check.update(data := file.read(min(part_bytes, check.left)))
            if not data or not (check.left or check.passes):
                raise DamagedChunk("cut short, or wrong checksum", chunk.name)
            yield data


def scan(folder: Path) -> Iterator[tuple[Chunk, float]]:
    """Each chunk with the time of its last use. Removes unfinished files, and those whose header is wrong."""
    for path in folder.iterdir():
        if path.suffix == ".part":
            path.unlink()
        elif path.suffix == ".chunk":
            try:
                with path.open("rb", buffering=0) as file:
                    chunk, status = Chunk.from_header(file.read(MAX_HEADER_BYTES)), os.fstat(file.fileno())
                if path.stem != chunk.name.hex() or status.st_size != chunk.file_bytes:
                    raise DamagedChunk("wrong name or size")
            except DamagedChunk:
                path.unlink()
            else:
                yield chunk, status.st_mtime


def remove(folder: Path, chunks: list[Chunk]) -> None:
    for chunk in chunks:
        with suppress(OSError):
            chunk_path(folder, chunk.name).unlink()
