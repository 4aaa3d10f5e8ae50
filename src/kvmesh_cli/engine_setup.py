"""From a command's options to an engine that can be launched: the program, the model, and sizes that fit."""

import os
import sys
from dataclasses import dataclass

from kvmesh_cli.provision import models, programs
from kvmesh_worker.llama import flags
from kvmesh_worker.sizing import plan
from kvmesh_worker.sizing.gguf_header import read_header, shard_paths
from kvmesh_worker.sizing.machine import read_machine


@dataclass(frozen=True)
class EngineOptions:
    model: str | None
    alias: str | None
    llama_server: str | None
    slots: int | None
    context: int | None
    threads: int | None
    flags: list[str]


def prepare(options: EngineOptions, workers: int) -> tuple[flags.Launch, plan.Plan]:
    """May download and install, so call it before an event loop starts."""
    user = flags.UserFlags(options.flags, os.environ)
    slots = _flag(user, flags.SLOTS, options.slots)
    threads = _flag(user, flags.THREADS, options.threads)
    total_context = _flag(user, flags.CONTEXT, options.context and options.context * (slots or 1))
    if not options.model:
        print(
            f"No --model given, so this is a demonstration with {models.DEMO_MODEL}, a tiny model that answers poorly.",
            file=sys.stderr,
        )
    model = models.resolve(options.model or models.DEMO_MODEL)
    header = read_header(model.path)
    program = programs.llama_server(options.llama_server)
    weights = sum(shard.stat().st_size for shard in shard_paths(model.path))
    facts = plan.describe(header, weights, user.value(flags.KEY_TYPE), user.value(flags.VALUE_TYPE))
    context = options.context
    if total_context and (user.on_command_line(flags.CONTEXT) or not context):
        # llama-server's own flag is the total, which is one slot's unless the user asks for more slots.
        slots = slots or 1
        context = total_context // slots
    sizes = plan.plan(facts, read_machine(), workers=workers, slots=slots, context=context, threads=threads)
    alias = options.alias or model.name
    return flags.Launch(program, model.path, alias, sizes.slots, sizes.context, sizes.threads, user), sizes


def _flag(user: flags.UserFlags, option: flags.Option, ours: int | None) -> int | None:
    """An engine flag beats our option, which beats the engine's variable. Zero and less mean "automatic"."""
    theirs = max(0, user.number(option) or 0) or None
    return theirs if user.on_command_line(option) else ours or theirs
