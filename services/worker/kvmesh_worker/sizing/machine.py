"""What this machine, or the container that we run in, has to give."""

import math
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_ROOT = Path("/")
# The limit, the usage, and the prefix of memory.stat's totals, in cgroup v2 and v1.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


@dataclass(frozen=True)
class Gpu:
    # As llama-server calls it.
    name: str
    total: int
    free: int
    # Its memory is the host's.
    unified: bool = False


@dataclass(frozen=True)
class Machine:
    cores: int
    total_memory: int
    # Bytes that are free or can be reclaimed.
    memory: int
    gpus: tuple[Gpu, ...] = ()


def read_machine() -> Machine:
    total, available = read_memory()
    if (sys.platform, platform.machine()) == ("darwin", "arm64"):
        return Machine(_cores(), total, available, (apple_gpu(total, available),))
    cards = nvidia_gpus(nvidia_smi("--query-gpu=index,uuid,memory.total,memory.free"), os.environ)
    return Machine(_cores(), total, available, cards or amd_gpus(_ROOT, os.environ))


def read_memory() -> tuple[int, int]:
    """Total and available bytes."""
    host = psutil.virtual_memory()
    return within_cgroups(_ROOT, host.total, host.available)


def _cgroups(root: Path, controller: str) -> list[Path]:
    """Our cgroups and those around them, since each may have a limit."""
    folders: list[Path] = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top = root / "sys/fs/cgroup" / controllers
                own = top / path.lstrip("/")
                folders += [folder for folder in (own, *own.parents) if folder.is_relative_to(top)]
    return folders


def within_cgroups(root: Path, total: int, available: int) -> tuple[int, int]:
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                if (limit := int((group / limit_file).read_text())) > 0:
                    total, available = min(total, limit), min(available, limit)
                    stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                    cache = sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                    available = min(available, limit - int((group / usage_file).read_text()) + cache)
    return total, max(0, available)


def _cores() -> int:
    # Two threads on one core slow llama.cpp down.
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups(_ROOT, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def nvidia_smi(query: str) -> list[list[str]]:
    """The rows of its answer; none without a working driver."""
    try:
        command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
        output = subprocess.run(command, capture_output=True, check=True, timeout=3, text=True).stdout
    except OSError, subprocess.SubprocessError:
        return []
    return [[field.strip() for field in line.split(",")] for line in output.splitlines() if line.strip()]


def nvidia_gpus(rows: list[list[str]], environment: Mapping[str, str]) -> tuple[Gpu, ...]:
    """The cards that CUDA shows, from rows of index, UUID, total MiB and free MiB."""
    try:
        cards = {(index, uuid): (int(total) << 20, int(free) << 20) for index, uuid, total, free in rows}
    except ValueError:
        return ()
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    # Otherwise CUDA numbers the fastest card first, and nvidia-smi cannot tell which that is.
    ordered = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({total for total, _ in cards.values()}) == 1
    chosen = list(cards.values()) if visible is None else []
    for word in map(str.strip, visible.split(",") if visible else []):
        by_uuid = word.startswith("GPU-")
        found = [card for (index, uuid), card in cards.items() if index == word or (by_uuid and uuid.startswith(word))]
        if not found:
            break  # as CUDA does
        chosen.append(found[0] if ordered or by_uuid else min(cards.values(), key=lambda card: card[1]))
    return tuple(Gpu(f"CUDA{number}", *card) for number, card in enumerate(chosen))


def amd_gpus(root: Path, environment: Mapping[str, str]) -> tuple[Gpu, ...]:
    cards = []
    for file in sorted(root.glob("sys/class/drm/renderD*/device/mem_info_vram_total")):
        with suppress(OSError, ValueError):
            total = int(file.read_text())
            # An integrated GPU reports a small carve-out, and works in the host's memory.
            if total > 2 << 30:
                cards.append((total, total - int(file.with_name("mem_info_vram_used").read_text())))
    for variable in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        if variable in environment:
            numbered = {str(number): card for number, card in enumerate(cards)}
            cards = [numbered[word] for word in environment[variable].split(",") if word in numbered]
    return tuple(Gpu(f"ROCm{number}", *card) for number, card in enumerate(cards))


def apple_gpu(total: int, available: int) -> Gpu:
    """macOS lets Metal wire two thirds of the memory, and three quarters on larger machines."""
    limit = total * 3 // 4 if total > 36 << 30 else total * 2 // 3
    return Gpu("MTL0", limit, min(limit, available), unified=True)
