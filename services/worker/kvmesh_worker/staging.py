"""The slot files that the engine writes and reads: in memory while a budget allows, otherwise on disk.

Saved files stay in memory as a hot tier, which restores without assembly.
"""

import asyncio
import itertools
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kvmesh.prefix import Name, Tokens
from kvmesh.tasks import in_thread

_SPARE_STEP = 8 << 20
# Every request is compared with each of them.
_MOST_HOT = 32


@dataclass(frozen=True)
class Saved:
    namespace: Name
    tokens: Tokens
    prompt_end: int
    # The positions of its checkpoints; none if it can be cut anywhere.
    stops: tuple[int, ...] = ()

    def usable(self, tokens: Tokens) -> int:
        shared = self.tokens.shared_with(tokens)
        return max((stop for stop in self.stops if stop <= shared), default=0) if self.stops else shared

    def supersedes(self, old: Saved) -> bool:
        """Whether this is a later turn of that one's conversation."""
        usable = old.usable(self.tokens)
        if old.stops:
            # One without a reply was saved for prompts to fork from.
            return usable > 0 and self.prompt_end > old.prompt_end < len(old.tokens)
        return usable == len(old.tokens) or self.prompt_end > old.prompt_end <= usable


@dataclass(eq=False)
class StagedFile:
    # In the engine's slot folder; for a file on disk it is a link.
    path: Path
    size: int
    in_memory: bool
    # A file that holds nothing is a spare, kept because its pages are already allocated.
    saved: Saved | None = None
    users: int = 0


class Staging:
    def __init__(self, slot_dir: Path, disk_dir: Path | None, memory_budget: int, prefix: str = "") -> None:
        """Without a `disk_dir` every file lies in the slot folder, where `prefix` tells ours from others'."""
        if disk_dir:
            shutil.rmtree(disk_dir, ignore_errors=True)
            disk_dir.mkdir(mode=0o700, exist_ok=True)
        self.prefix = prefix
        self._slot_dir = slot_dir
        self._disk_dir = disk_dir.absolute() if disk_dir else slot_dir
        self._budget = memory_budget
        # Least recently used first.
        self._files: list[StagedFile] = []
        self._numbers = itertools.count()
        self._allocating = asyncio.Lock()

    def sweep(self) -> None:
        """Deletes our files from the slot folder, also those that a crash left."""
        for path in self._slot_dir.glob(f"{self.prefix}*.slot"):
            path.unlink(missing_ok=True)

    @property
    def used_bytes(self) -> int:
        return sum(file.size for file in self._files)

    async def purge(self, doomed: Callable[[Name], bool]) -> None:
        """Spares go too, since their pages hold whatever was in them last."""
        files = [file for file in self._files if not file.saved or doomed(file.saved.namespace)]
        in_use = [file for file in files if file.users and file.saved]
        while any(file.users for file in in_use):
            await asyncio.sleep(0.01)
        idle = (file for file in files if file in self._files and not file.users)
        await self._delete([file for file in idle if not file.saved or doomed(file.saved.namespace)])

    def fits_in_memory(self, size: int) -> bool:
        return size <= self._budget

    def holding(self, namespace: Name, tokens: Tokens) -> list[tuple[StagedFile, int]]:
        """The saved files that begin like `tokens`, each with the length that can be used."""
        found = ((f, f.saved.usable(tokens)) for f in self._files if f.saved and f.saved.namespace == namespace)
        return [(file, length) for file, length in found if length]

    def mark_saved(self, file: StagedFile, saved: Saved) -> None:
        for earlier, _ in self.holding(saved.namespace, saved.tokens):
            # Until it is cut, a file's checkpoints are nowhere else.
            if earlier.saved and saved.supersedes(earlier.saved) and not (saved.stops and earlier.users):
                earlier.saved = None
        file.saved, file.size = saved, file.path.stat().st_size

    async def make_spare(self, size: int) -> None:
        if self.fits_in_memory(size):
            async with self.blank(size, recycle=True) as spare:
                with spare.path.open("r+b", buffering=0) as file:
                    for at in range(0, size, _SPARE_STEP):
                        await in_thread(file.write, bytes(min(_SPARE_STEP, size - at)))

    @asynccontextmanager
    async def use(self, file: StagedFile) -> AsyncIterator[StagedFile]:
        file.users += 1
        self._files.remove(file)
        self._files.append(file)
        try:
            yield file
        finally:
            file.users -= 1
            spares = sorted(self._spares(), key=lambda spare: spare.size)
            on_disk = [idle for idle in self._files if not (idle.users or idle.in_memory)]
            hot = [idle for idle in self._files if idle.in_memory and idle.saved and not idle.users]
            await self._delete(on_disk + spares[:-1] + hot[:-_MOST_HOT])

    @asynccontextmanager
    async def blank(self, size: int, *, recycle: bool) -> AsyncIterator[StagedFile]:
        """A file with room for `size` bytes. Writing over a spare's pages is about three times as fast as new ones."""
        async with self._allocating:
            file = await self._allocate(size, recycle)
        async with self.use(file):
            yield file

    def _spares(self) -> list[StagedFile]:
        return [file for file in self._files if file.in_memory and not (file.users or file.saved)]

    async def _allocate(self, size: int, recycle: bool) -> StagedFile:
        while self.fits_in_memory(size):
            spare = next(iter(self._spares()), None) if recycle else None
            growth = size - (spare.size if spare else 0)
            in_memory = [file for file in self._files if file.in_memory]
            room = min(self._budget - sum(file.size for file in in_memory), shutil.disk_usage(self._slot_dir).free)
            if growth <= room:
                file = spare or self._create(in_memory=True)
                file.size = size
                return file
            idle = next((file for file in in_memory if not file.users and file is not spare), None)
            if not idle:
                break
            if recycle and not spare:
                idle.saved = None
            else:
                await self._delete([idle])
        return self._create(in_memory=False)

    def _create(self, *, in_memory: bool) -> StagedFile:
        path = self._slot_dir / f"{self.prefix}{next(self._numbers)}.slot"
        real = path if in_memory else self._disk_dir / path.name
        real.touch(mode=0o600)
        if real != path:
            path.symlink_to(real)
        self._files.append(StagedFile(path, 0, in_memory))
        return self._files[-1]

    async def _delete(self, files: list[StagedFile]) -> None:
        for file in files:
            self._files.remove(file)
        if files:
            # Freeing gigabytes takes long enough to pause a token stream.
            await in_thread(self._unlink, files)

    def _unlink(self, files: list[StagedFile]) -> None:
        for file in files:
            for path in (file.path, self._disk_dir / file.path.name):
                with suppress(OSError):
                    path.unlink()
