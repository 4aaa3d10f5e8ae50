"""Folders that belong to one running process."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvmesh.errors import SetupError

_SHARED_MEMORY = Path("/dev/shm")
_SCRATCH_PREFIX = "kvmesh-run-"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if another process has the folder. The kernel frees the lock however its holder ends."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def data_folder(folder: Path) -> Iterator[Path]:
    with ExitStack() as stack:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            stack.enter_context(_locked(folder.resolve()))
        except BlockingIOError:
            raise SetupError(f"another kvmesh is using {folder}: stop it, or choose another --data-dir") from None
        yield folder


def in_memory(folder: Path) -> bool:
    return folder.is_relative_to(_SHARED_MEMORY)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder, in memory on Linux, whose path is short enough for a Unix socket.

    Those that crashed processes left are removed first.
    """
    parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else Path("/tmp")
    for stale in parent.glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError), _locked(stale):
            if stale.stat().st_uid == os.getuid():
                shutil.rmtree(stale)
    # It takes the name that is swept only once it is locked.
    draft = Path(tempfile.mkdtemp(prefix="kvmesh-new-", dir=parent))
    with _locked(draft):
        folder = draft.rename(parent / draft.name.replace("kvmesh-new-", _SCRATCH_PREFIX))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
