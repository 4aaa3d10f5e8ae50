"""What this machine, or the container that we run in, has to give."""

import math
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Machine:
    cores: int
    # Bytes that are free or can be reclaimed.
    memory: int
    gpu_memory: int = 0


def read_machine() -> Machine:
    return Machine(_cores(), available_memory(), _gpu_memory())


def _own_cgroups() -> list[Path]:
    """Our cgroup (v2) and those around it, since each may have a limit."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                own = _CGROUPS / line[3:].lstrip("/")
                return [folder for folder in (own, *own.parents) if folder.is_relative_to(_CGROUPS)]
    return []


def _cores() -> int:
    # Two threads on one core slow llama.cpp down.
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    for group in _own_cgroups():
        with suppress(OSError, ValueError):
            quota, period = map(int, (group / "cpu.max").read_text().split())
            limits.append(math.ceil(quota / period))
    return min(limits)


def available_memory() -> int:
    limits = [psutil.virtual_memory().available]
    for group in _own_cgroups():
        with suppress(OSError, ValueError, KeyError):
            stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            used = int((group / "memory.current").read_text()) - int(stats["active_file"]) - int(stats["inactive_file"])
            limits.append(int((group / "memory.max").read_text()) - used)
    return max(0, min(limits))


def _gpu_memory() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    command = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    try:
        selection = [] if visible is None else [f"--id={visible}"]
        output = subprocess.run([*command, *selection], capture_output=True, check=True, timeout=5).stdout
        return sum(map(int, output.split())) << 20
    except (OSError, ValueError, subprocess.SubprocessError):
        return 0
