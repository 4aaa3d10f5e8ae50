"""The namespace: everything besides the tokens that decides what a model's rows are."""

import csv
import os
from contextlib import suppress
from pathlib import Path

import msgspec
from blake3 import blake3

from kvmesh.prefix import Name, digest
from kvmesh_worker.llama.flags import STATE_FILE_OPTIONS, STATE_OPTIONS, Launch
from kvmesh_worker.sizing.gguf_header import GgufHeader, shard_paths
from kvmesh_worker.slot_file import Layout

# f32, f16 and bf16. The engine rotates K and V before it stores them in any other type.
_UNROTATED_TYPES = {0, 1, 30}


def signature(path: Path) -> str:
    """Changes whenever the file does; unlike mtime, ctime cannot be set back."""
    status = path.stat()
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class FileFacts:
    """What took long to learn about a file, remembered until the file changes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known: dict[str, tuple[str, str]] = {}
        with suppress(OSError, msgspec.DecodeError):
            self._known = msgspec.json.decode(path.read_bytes(), type=dict[str, tuple[str, str]])

    def recall(self, topic: str, file: Path) -> str | None:
        known_signature, value = self._known.get(f"{topic}:{file.absolute()}", ("", ""))
        return value if known_signature == signature(file) else None

    def remember(self, topic: str, file: Path, signature_before: str, value: str) -> None:
        self._known[f"{topic}:{file.absolute()}"] = (signature_before, value)
        with suppress(OSError):
            self._path.write_bytes(msgspec.json.encode(self._known))

    def content_hash(self, file: Path) -> str:
        before, value = signature(file), self.recall("blake3", file)
        if not value:
            value = _hash_file(file)
            self.remember("blake3", file, before, value)
        return value


def _hash_file(path: Path) -> str:
    hasher = blake3(max_threads=blake3.AUTO)
    with path.open("rb", buffering=0) as file:
        while block := file.read(8 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def _adapters(launch: Launch) -> list[tuple[str, Path, str]]:
    """Each LoRA and control vector as (flag, file, scale)."""
    found = []
    for option in STATE_FILE_OPTIONS:
        for values in launch.user.occurrences(option):
            for item in next(csv.reader(values[:1]), []):
                file, _, scale = item.rpartition(":") if option.flags[0].endswith("-scaled") else (item, "", "")
                found.append((option.flags[0], Path(file), scale))
    return found


def state_files(launch: Launch) -> list[Path]:
    """The files whose content decides the rows. Newer engines also take options from two configuration files."""
    folders = (Path("/etc/llama.cpp"), Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "llama.cpp")
    configs = [folder / "config.ini" for folder in folders if os.access(folder / "config.ini", os.R_OK)]
    return [*shard_paths(launch.model), *(file for _, file, _ in _adapters(launch)), *configs]


def namespace(launch: Launch, hashes: list[str], header: GgufHeader, layout: Layout | None, context: int) -> Name:
    """`hashes` are those of `state_files`. Stored chunks are found by this name, so it must never change for them."""
    short_context = header.number("rope.scaling.original_context_length")
    identity = {
        "files": hashes,
        "adapters": [(flag, scale) for flag, _, scale in _adapters(launch)],
        "options": {o.flags[0]: values for o in STATE_OPTIONS if (values := list(launch.user.occurrences(o)))},
        # LongRoPE models switch their frequencies with the size of the slot.
        "long_rope": header.has_tensor("rope_factors_long.weight") and context > short_context,
        "planes": [(plane.ggml_type, plane.row_bytes) for plane in layout.planes] if layout else None,
        "rotation": _rotation(launch, layout) if layout else None,
    }
    return digest(b"llama.cpp", msgspec.json.encode(identity))


def _rotation(launch: Launch, layout: Layout) -> object:
    if all(plane.ggml_type in _UNROTATED_TYPES for plane in layout.planes):
        return layout.rotation if any(layout.rotation) else None
    # Format 2 does not record the rotation, so its quantized rows are kept apart.
    return layout.rotation or launch.user.environment.get("LLAMA_ATTN_ROT_DISABLE", "")
