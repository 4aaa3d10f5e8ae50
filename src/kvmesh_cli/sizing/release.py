"""What a llama-server says about itself."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from kvmesh.errors import SetupError
from kvmesh_worker.sizing.settings import NEWER_BUILD, OLDER_BUILD, Build


@dataclass(frozen=True)
class Release:
    program: Path
    flags: frozenset[str]

    @property
    def build(self) -> Build:
        # A build from a source archive has no version number, so a flag that b9222 lacks dates it.
        return NEWER_BUILD if "--checkpoint-min-step" in self.flags else OLDER_BUILD


# What kvmesh would install has at least these.
NOT_INSTALLED = Release(Path("llama-server"), frozenset({"--cache-ram", "--slot-save-path"}))


def read_release(program: Path) -> Release:
    try:
        answer = subprocess.run([program, "--help"], capture_output=True, timeout=60, text=True, errors="replace")
    except subprocess.TimeoutExpired:
        raise SetupError(f"{program} does not answer --help") from None
    return Release(program, frozenset(re.findall(r"--[a-z][\w-]*", answer.stdout + answer.stderr)))
