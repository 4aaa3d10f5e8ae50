"""`kvmesh engine`."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from importlib.util import find_spec
from typing import Annotated

import typer

from kvmesh.errors import SetupError
from kvmesh_cli import options as o


class Dtype(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class Mode(StrEnum):
    AUTO = "auto"
    LAYER = "layer"
    FULL = "full"


def _switch(name: str, help: str) -> object:
    return typer.Option(f"--{name}/--no-{name}", envvar=f"KVMESH_{name.upper().replace('-', '_')}", help=help)


def engine(
    model: Annotated[
        str | None,
        o.option("model", "A folder of safetensors, or OWNER/NAME on Hugging Face.", show_default="a demonstration"),
    ] = None,
    ctx: Annotated[int | None, o.option("ctx", "Tokens a conversation.", min=2, show_default="up to 8192")] = None,
    slots: Annotated[int, o.option("slots", "Conversations held at once.", min=1)] = 20,
    threads: o.Threads = None,
    weights_device: Annotated[str, o.option("weights-device", "Holds weights and KV: disk, cpu or cuda:N.")] = "disk",
    compute_device: Annotated[str, o.option("compute-device", "Runs the kernels: cpu or cuda:N.")] = "cpu",
    fallback_device: Annotated[str, o.option("fallback-device", "Takes over after device errors, or none.")] = "cpu",
    memory_budget: Annotated[
        int | None,
        o.option(
            "memory-budget",
            "For weights on the compute device.",
            parser=o.parse_size,
            metavar="SIZE",
            show_default="what fits",
        ),
    ] = None,
    dtype: Annotated[Dtype, o.option("dtype", "The type to compute in.", case_sensitive=False)] = Dtype.AUTO,
    mode: Annotated[
        Mode, o.option("mode", "Layers that stay resident: what fits, none, or all.", case_sensitive=False)
    ] = Mode.AUTO,
    prefetch: Annotated[bool, _switch("prefetch", "Load the next layer while this one computes.")] = True,
    retries: Annotated[int, o.option("retries", "Of a layer, before the fallback.", min=0)] = 1,
    verify_devices: Annotated[bool, _switch("verify-devices", "Check and log the devices first.")] = True,
    log_level: o.LogLevel = o.Level.INFO,
) -> None:
    """Run a safetensors model behind the line protocol, streaming the layers that do not fit."""
    from kvmesh.logs import configure_logs

    say = _claim_stdout()
    configure_logs("engine", log_level)
    try:
        require_extra("torch", "transformers")
        limit_spinning()
        import torch

        from kvmesh_cli.provision import cache, safetensors_model
        from kvmesh_engine.config import StreamConfig
        from kvmesh_engine.conversations import Conversations
        from kvmesh_engine.decoder import Decoder
        from kvmesh_engine.server import serve
        from kvmesh_worker.llama.identity import FileFacts
        from kvmesh_worker.sizing.machine import read_memory

        config = StreamConfig(
            weights_device=weights_device,
            compute_device=compute_device,
            fallback_device=fallback_device,
            memory_budget=memory_budget,
            mode=mode.value,
            prefetch=prefetch,
            retries=retries,
            verify_devices=verify_devices,
            max_seq_len=ctx,
        )
        if threads:
            torch.set_num_threads(threads)
        folder, files = safetensors_model.resolve(model)
        decoder = Decoder(
            folder, files, config, None if dtype is Dtype.AUTO else getattr(torch, dtype), read_memory()[1]
        )
        with suppress(OSError):
            cache.folder("models").mkdir(parents=True, exist_ok=True)
        facts = FileFacts(cache.folder("models") / "hashes.json")
        conversations = Conversations(decoder, slots, [facts.content_hash(file) for file in files])
    except (SetupError, OSError, RuntimeError, MemoryError) as error:
        say(f"ERROR {' '.join(str(error).split()) or 'out of memory'}")
        raise typer.Exit(1) from None
    # Not sys.stdin, whose lock the reading thread would hold while Python exits.
    serve(conversations, os.fdopen(os.dup(0), "rb"), say)


def require_extra(*modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise SetupError(f"{missing[0]} is not installed; install kvmesh with its extra `engine`")


def limit_spinning() -> None:
    """Before torch is imported.

    By default an OpenMP thread spins for milliseconds when it waits. Beside other work, that takes the core from the
    thread that it waits for, at every kernel.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def _claim_stdout() -> Callable[[str], None]:
    """Returns the only way to write there. What a library prints goes to stderr from now on."""
    output = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8", errors="backslashreplace")
    os.dup2(2, 1)

    def say(line: str) -> None:
        try:
            output.write(f"{line}\n")
        except BrokenPipeError:
            sys.exit(0)

    return say
