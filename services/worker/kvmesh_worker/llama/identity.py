"""The namespace: everything besides the tokens that decides what a model's rows are."""

import csv
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec
from blake3 import blake3

from kvmesh.prefix import Name, digest, scoped
from kvmesh_worker.llama.flags import STATE_FILE_OPTIONS, STATE_OPTIONS, Launch
from kvmesh_worker.llama.replies import Json
from kvmesh_worker.sizing.gguf_header import GgufHeader, shard_paths
from kvmesh_worker.slot_file.layout import Attention, Layout
from kvmesh_worker.slot_file.sketch import agree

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


def has_fixed_state(header: GgufHeader) -> bool:
    """Whether the model has a sliding window or recurrent layers, by its metadata."""
    return bool(header.number("attention.sliding_window")) or is_recurrent(header)


def is_recurrent(header: GgufHeader) -> bool:
    return any(part in key for key in header.metadata for part in (".ssm.", ".shortconv.", ".wkv.", ".kda."))


def identity(launch: Launch, hashes: list[str], header: GgufHeader, layout: Layout | None, props: Json) -> Name:
    """`hashes` are those of `state_files`. Stored chunks are found by this name, so it must never change for them."""
    context, short_context = (
        props["default_generation_settings"]["n_ctx"],
        header.number("rope.scaling.original_context_length"),
    )
    described: dict[str, object] = {
        "files": hashes,
        "adapters": [(flag, scale) for flag, _, scale in _adapters(launch)],
        "options": {o.flags[0]: values for o in STATE_OPTIONS if (values := list(launch.user.occurrences(o)))},
        # LongRoPE models switch their frequencies with the size of the slot.
        "long_rope": header.has_tensor("rope_factors_long.weight") and context > short_context,
    }
    if layout and not layout.opaque:
        sections = [section and _section(launch, section) for section in (layout.full, layout.window)]
        described["state"] = [*sections, layout.recurrent_bytes]
    else:
        # We cannot see what such a file depends on, so it serves only the same engine with the same settings.
        described["engine"] = [
            layout and layout.version,
            props["total_slots"],
            context,
            *engine_settings(launch, props),
        ]
    cuttable = layout.rewinds if layout else not has_fixed_state(header)
    return bytes([not cuttable]) + digest(b"llama.cpp", msgspec.json.encode(described))[1:]


def engine_settings(launch: Launch, props: Json) -> list[object]:
    variables = sorted(item for item in launch.user.environment.items() if item[0].startswith("LLAMA_"))
    return [props.get("build_info"), launch.user.words, variables]


def _section(launch: Launch, section: Attention) -> object:
    """What stays the same when only the engine's release, its slots or flash attention change."""
    planes = [(plane.ggml_type, plane.row_bytes) for plane in section.planes]
    if all(ggml_type in _UNROTATED_TYPES for ggml_type, _ in planes):
        return planes, section.rotation if any(section.rotation) else None
    # Format 2 does not record the rotation, so its quantized rows are kept apart.
    return planes, section.rotation or launch.user.environment.get("LLAMA_ATTN_ROT_DISABLE", "")


def namespace(identity: Name, rows: bytes, folder: Path, same: Callable[[bytes, bytes], bool] = agree) -> Name:
    """The first namespace of this identity that was created with such a sketch of the probe's `rows`, or a new one.

    Settings that we do not know of show in the rows. Nothing is deleted, so going back to them finds the cache again.
    """
    for variant in count():
        name = scoped(identity, b"variant", str(variant).encode()) if variant else identity
        file = folder / f"{name.hex()}.sketch"
        # A full disk or a power cut can leave it empty.
        if not file.exists() or (rows and not file.stat().st_size):
            with suppress(OSError):
                file.touch(mode=0o600)
                file.write_bytes(rows)
            break
        if same(file.read_bytes(), rows):
            break
    return name
