"""Whose state a namespace holds. Its name is a hash and does not tell, so the worker keeps a list beside its store."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kvmesh.prefix import FAMILY_BYTES, Name, scoped
from kvmesh.tasks import in_thread

# Namespaces that may be listed although nothing of them is stored yet.
_MOST_UNSTORED = 4096


@dataclass(frozen=True)
class Owner:
    """Empty and None stand for "not known"."""

    model: str
    tenant: bytes | None


class _List(msgspec.Struct):
    # By the engine's namespace.
    models: dict[Name, str] = {}
    # Oldest first.
    tenants: dict[Name, bytes] = {}


def engines_of(folder: Path) -> list[Name]:
    """The namespaces of the engines that have used the store in that folder. It lists all the store's files."""
    return [bytes.fromhex(file.stem) for file in folder.glob("[0-9a-f]" * 32 + ".sketch")]


class Owners:
    def __init__(self, folder: Path, stored: Collection[Name]) -> None:
        """`folder` is the store's, and `stored` a live view of its namespaces."""
        self._folder, self._stored = folder, stored
        self._path = folder.parent / "owners"
        self._list = _List()
        self._changed = False
        with suppress(OSError, msgspec.DecodeError):
            self._list = msgspec.msgpack.decode(self._path.read_bytes(), type=_List)

    def note_model(self, namespace: Name, model: str) -> None:
        self._changed |= self._list.models.get(namespace) != model
        self._list.models[namespace] = model

    def note_tenant(self, namespace: Name, tenant: bytes) -> None:
        tenants = self._list.tenants
        if namespace not in tenants:
            tenants[namespace], self._changed = tenant, True
        if len(tenants) > len(self._stored) + 2 * _MOST_UNSTORED:
            for name in list(tenants)[:-_MOST_UNSTORED]:
                if name not in self._stored:
                    del tenants[name]

    async def keep(self) -> None:
        """One call at a time. Raises OSError."""
        if self._changed:
            self._changed = False
            await in_thread(self._write, msgspec.msgpack.encode(self._list))

    def _write(self, data: bytes) -> None:
        draft = self._path.with_suffix(".part")
        draft.touch(mode=0o600)
        draft.write_bytes(data)
        draft.replace(self._path)

    async def directory(self, tenants: Iterable[bytes]) -> Directory:
        """State that came from a peer is not listed, but without a salt its name follows from its tenant's."""
        engines = {*await in_thread(engines_of, self._folder), *self._list.models}
        derived = {scoped(engine, tenant, b""): tenant for tenant in (b"", *tenants) for engine in engines}
        models = {engine[:FAMILY_BYTES]: model for engine, model in self._list.models.items()}
        return Directory(models, derived | self._list.tenants)


@dataclass(frozen=True)
class Directory:
    models: dict[bytes, str]
    tenants: dict[Name, bytes]

    def owner(self, namespace: Name) -> Owner:
        return Owner(self.models.get(namespace[:FAMILY_BYTES], ""), self.tenants.get(namespace))
