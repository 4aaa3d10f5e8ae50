"""From a command's options, and an engine pool's environment, to a subprocess engine that can be started."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from kvmesh.errors import SetupError
from kvmesh_cli import options as o
from kvmesh_cli.engine_command import require_extra
from kvmesh_cli.engine_setup import demonstration
from kvmesh_cli.option_groups import Engines
from kvmesh_cli.provision import checkpoint, safetensors_model, tokenizer
from kvmesh_worker.pipe.start import Program
from kvmesh_worker.sizing.machine import read_machine

# The options that are passed on to `kvmesh engine`.
STREAMING = ("memory_budget", "weights_device", "compute_device", "fallback_device")
# Each may grow to a whole context of KV, outside the memory budget. The store holds the other conversations.
_SLOTS = 4
# Where a pool kept its tokenizer, which it preferred to a download.
_LOCAL_TOKENIZERS = (Path(checkpoint.TOKENIZER), Path("tokenizer") / checkpoint.TOKENIZER)


def _count(environment: Mapping[str, str], name: str) -> int | None:
    if not (text := environment.get(name, "").strip()):
        return None
    if not (text.isdecimal() and int(text)):
        raise SetupError(f"{name}={text} is not a number above 0")
    return int(text)


def workers(engines: Engines, given: int | None) -> int:
    return given or (engines.subprocess and _count(os.environ, "N_ENGINES")) or 1


def prepare(engines: Engines, workers: int) -> Program:
    """May download, so call it before an event loop starts."""
    # Not --llama-server, which only says where a program lies and is often in the environment.
    if others := engines.given("attach", "slot_dir"):
        raise SetupError(f"{next(iter(others))} is for llama-server, not for a subprocess engine")
    threads = engines.threads or _count(os.environ, "OMP_NUM_THREADS")
    repository = os.environ.get("HF_REPO_ID", "").strip()
    if engines.engine_command is None:
        require_extra("torch", "transformers")
        model = engines.model or repository or demonstration()
        folder, _ = safetensors_model.resolve(model)
        threads = threads or max(1, read_machine().cores // workers)
        command, source = _own_command(engines, folder, threads, workers), engines.tokenizer or str(folder)
    else:
        command = _given_command(engines)
        local = next((str(file) for file in _LOCAL_TOKENIZERS if file.is_file()), None)
        if not (source := engines.tokenizer or engines.model or local or repository):
            raise SetupError("--engine-command needs --tokenizer: a tokenizer.json, its folder, or OWNER/NAME")
        model = engines.model or source
    return Program(
        command=[*command, *o.engine_flags(engines.engine_flags)],
        tokenizer=tokenizer.resolve(source),
        alias=engines.alias or _name(model),
        slots=engines.slots,
        context=engines.ctx,
        threads=threads or 1,
        timeout=engines.request_timeout,
    )


def _name(model: str) -> str:
    path = Path(os.path.abspath(model.strip()))  # noqa: PTH100 (links keep the name that the user chose)
    return path.parent.name if path.suffix in (".json", ".safetensors") else path.name


def _own_command(engines: Engines, folder: Path, threads: int, workers: int) -> list[str]:
    options = {"--model": folder, "--threads": threads, "--slots": _SLOTS}
    options |= engines.given("slots", "ctx", *STREAMING)
    if workers > 1 and engines.compute_device in (None, "cpu"):
        # Each would otherwise take what it finds free, at the same moment.
        options.setdefault("--memory-budget", read_machine().memory * 3 // 4 // workers)
    return [sys.executable, "-P", "-m", "kvmesh_cli", "engine", *(f"{flag}={value}" for flag, value in options.items())]


def _given_command(engines: Engines) -> list[str]:
    if streaming := engines.given(*STREAMING):
        raise SetupError(f"{next(iter(streaming))} is for `kvmesh engine`: put your engine's own flags in its command")
    text = (engines.engine_command or "").strip()
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise SetupError(f"--engine-command cannot be read: {error}") from None
    if not words:
        raise SetupError("--engine-command is empty")
    words = [os.path.expanduser(word) for word in words]  # noqa: PTH111 (most words are no paths)
    if not shutil.which(words[0]):
        raise SetupError(f"--engine-command: {words[0]} is not a program that can be run; no shell reads the command")
    return words
