"""What probes have measured, kept in the user's cache folder."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvmesh_cli.provision import cache
from kvmesh_worker.sizing.gguf_header import shard_paths
from kvmesh_worker.sizing.machine import Machine
from kvmesh_worker.sizing.plan import Measured
from kvmesh_worker.sizing.settings import BLOCK_BYTES, Settings


def subject(model: Path, settings: Settings, machine: Machine) -> str:
    """Names the model, the hardware and the flags that move memory. A result holds only for the same three."""
    files = [(str(shard.resolve()), shard.stat().st_size, shard.stat().st_mtime_ns) for shard in shard_paths(model)]
    # The kernel's figure for the total moves by a few pages between boots.
    hardware = machine.cores, round(machine.total_memory / 2**28), [(gpu.name, gpu.total) for gpu in settings.gpus]
    offload = settings.gpu_layers, settings.kv_offload, settings.pinned_bytes, settings.split_rows
    buffers = settings.micro_batch, settings.flash_attention, settings.full_window
    return cache.key(files, hardware, offload, buffers, settings.draft, settings.projector_bytes)


def path(name: str) -> Path:
    return cache.folder("probes") / name


def read[T](file: Path, kind: type[list[T]]) -> list[T]:
    try:
        return msgspec.json.decode(file.read_bytes(), type=kind)
    except OSError, msgspec.DecodeError:
        return []


def write(file: Path, entries: Sequence[object]) -> None:
    with cache.writing(file):
        draft = file.with_suffix(".partial")
        draft.write_bytes(msgspec.json.encode(entries))
        draft.replace(file)


def results_path(name: str) -> Path:
    return path(f"{name}.json")


def read_results(name: str) -> list[Measured]:
    return [each for each in read(results_path(name), list[Measured]) if each.kv_type in BLOCK_BYTES]


def write_result(name: str, result: Measured) -> None:
    write(results_path(name), [*(each for each in read_results(name) if each.kv_type != result.kv_type), result])
