"""From a command's options to an engine that can be launched: the program, the model, and sizes that fit."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from kvmesh_cli.provision import models, programs
from kvmesh_cli.sizing import saved
from kvmesh_worker.llama import flags
from kvmesh_worker.sizing.machine import Machine, read_machine
from kvmesh_worker.sizing.model import Model, read_model
from kvmesh_worker.sizing.plan import Plan, Wishes, plan
from kvmesh_worker.sizing.settings import OLDER_BUILD, Build, Settings, interpret


@dataclass(frozen=True)
class EngineOptions:
    model: str | None
    alias: str | None
    llama_server: str | None
    slots: int | None
    context: int | None
    threads: int | None
    flags: list[str]


def demonstration() -> str:
    print(
        f"No --model given, so this is a demonstration with {models.DEMO_MODEL}, a tiny model that answers poorly.",
        file=sys.stderr,
    )
    return models.DEMO_MODEL


def prepare(options: EngineOptions, workers: int) -> tuple[flags.Launch, Plan]:
    """May download and install, so call it before an event loop starts."""
    user = flags.UserFlags(options.flags, os.environ)
    wishes = read_wishes(options, user, workers)
    model = models.resolve(options.model or demonstration())
    sizes = plan_engine(model.path, user, wishes, read_machine())
    # With both given, as for the workers of `up`, there was no choice to explain.
    if not (wishes.slots and wishes.context):
        for reason in sizes.reasons:
            if reason.warning or reason.topic == "probe":
                print(f"Note: {reason.text}.", file=sys.stderr)
            elif reason.topic == "KV type" and _type_flags(sizes):
                print(f"Note: the KV type is {sizes.settings.key_type}, since {reason.text}.", file=sys.stderr)
    program = programs.llama_server(options.llama_server)
    return launch(program, model.path, options.alias or model.name, user, sizes), sizes


def plan_engine(
    path: Path, user: flags.UserFlags, wishes: Wishes, machine: Machine, build: Build = OLDER_BUILD
) -> Plan:
    settings = replace(read_settings(read_model(path), user, machine), build=build)
    return plan(settings, machine, wishes, saved.read_results(saved.subject(path, settings, machine)))


def read_settings(model: Model, user: flags.UserFlags, machine: Machine) -> Settings:
    draft, projector = user.value(flags.DRAFT_MODEL), user.value(flags.PROJECTOR)
    draft_model = read_model(Path(draft)) if draft else None
    return interpret(model, user, machine, draft_model, Path(projector).stat().st_size if projector else 0)


def launch(program: Path, model: Path, alias: str, user: flags.UserFlags, sizes: Plan) -> flags.Launch:
    # As the user's flags, a chosen KV type also reaches the workers that `up` starts.
    user = flags.UserFlags([*_type_flags(sizes), *user.words], user.environment)
    return flags.Launch(program, model, alias, sizes.slots, sizes.context, sizes.threads, user, sizes.checkpoints)


def _type_flags(sizes: Plan) -> list[str]:
    settings = sizes.settings
    if settings.types_given or settings.key_type == "f16":
        return []
    return ["--cache-type-k", settings.key_type, "--cache-type-v", settings.value_type]


def read_wishes(options: EngineOptions, user: flags.UserFlags, workers: int) -> Wishes:
    slots = _flag(user, flags.SLOTS, options.slots)
    total_context = _flag(user, flags.CONTEXT, options.context and options.context * (slots or 1))
    context = options.context
    if total_context and (user.on_command_line(flags.CONTEXT) or not context):
        # llama-server's own flag is the total, which is one slot's unless the user asks for more slots.
        slots = slots or 1
        context = max(1, total_context // slots)
    return Wishes(workers, slots, context, _flag(user, flags.THREADS, options.threads))


def _flag(user: flags.UserFlags, option: flags.Option, ours: int | None) -> int | None:
    """An engine flag beats our option, which beats the engine's variable. Zero and less mean "automatic"."""
    theirs = max(0, user.number(option) or 0) or None
    return theirs if user.on_command_line(option) else ours or theirs
