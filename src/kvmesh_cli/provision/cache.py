"""The user's cache folder, which any number of kvmesh processes may fill at once."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from kvmesh.errors import SetupError


def folder(section: str) -> Path:
    return user_cache_path("kvmesh").absolute() / section


def key(*facts: object) -> str:
    """A short file name that differs whenever the facts do."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


@contextmanager
def writing(entry: Path) -> Iterator[None]:
    """Holds the entry's lock. Another process may have written the entry meanwhile, so look again inside."""
    lock = FileLock(entry.with_name(f"{entry.name}.lock"))
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            print(f"Waiting for another process that is preparing {entry}", file=sys.stderr)
            lock.acquire()
        yield
    except OSError as error:
        raise SetupError(
            f"cannot write to the cache folder {entry.parent}: {error}. Set XDG_CACHE_HOME to use another one."
        ) from error
    finally:
        lock.release()
