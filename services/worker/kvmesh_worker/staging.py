"""The slot files that the engine writes and reads: in memory while a budget allows, otherwise on disk.

Saved files stay in memory as a hot tier, which restores without assembly.
"""

import asyncio
import itertools
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from kvmesh.prefix import Name, Tokens
from kvmesh.tasks import in_thread


@dataclass(eq=False)
class StagedFile:
    # In the engine's slot folder; for a file on disk it is a link.
    path: Path
    size: int
    in_memory: bool
    # What a saved file holds. A file without tokens is a spare, kept because its pages are already allocated.
    namespace: Name = b""
    tokens: Tokens = field(default_factory=Tokens)
    prompt_end: int = 0
    users: int = 0


class Staging:
    def __init__(self, slot_dir: Path, disk_dir: Path, memory_budget: int) -> None:
        shutil.rmtree(disk_dir, ignore_errors=True)
        disk_dir.mkdir(mode=0o700, exist_ok=True)
        self._slot_dir = slot_dir
        self._disk_dir = disk_dir.absolute()
        self._budget = memory_budget
        # Least recently used first.
        self._files: list[StagedFile] = []
        self._numbers = itertools.count()
        self._allocating = asyncio.Lock()

    def fits_in_memory(self, size: int) -> bool:
        return size <= self._budget

    def holding(self, namespace: Name, tokens: Tokens) -> list[tuple[StagedFile, int]]:
        """The saved files that begin like `tokens`, each with the length that they share."""
        shared = ((file, file.tokens.shared_with(tokens)) for file in self._files if file.namespace == namespace)
        return [(file, length) for file, length in shared if length]

    def mark_saved(self, file: StagedFile, namespace: Name, tokens: Tokens, prompt_end: int) -> None:
        for earlier, shared in self.holding(namespace, tokens):
            if shared == len(earlier.tokens) or prompt_end > earlier.prompt_end <= shared:
                earlier.tokens = Tokens()
        file.namespace, file.tokens, file.prompt_end = namespace, tokens, prompt_end
        file.size = file.path.stat().st_size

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
            await self._delete(on_disk + spares[:-1])

    @asynccontextmanager
    async def blank(self, size: int, *, recycle: bool) -> AsyncIterator[StagedFile]:
        """A file with room for `size` bytes. Writing over a spare's pages is about three times as fast as new ones."""
        async with self._allocating:
            file = await self._allocate(size, recycle)
        async with self.use(file):
            yield file

    def _spares(self) -> list[StagedFile]:
        return [file for file in self._files if file.in_memory and not (file.users or file.tokens)]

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
                idle.tokens = Tokens()
            else:
                await self._delete([idle])
        return self._create(in_memory=False)

    def _create(self, *, in_memory: bool) -> StagedFile:
        path = self._slot_dir / f"{next(self._numbers)}.slot"
        real = path if in_memory else self._disk_dir / path.name
        real.touch(mode=0o600)
        if not in_memory:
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
