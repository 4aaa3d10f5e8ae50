"""`kvmesh plan`: gathers the facts, and reports the plan as text or JSON."""

import os
import shlex
import shutil
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from rich.table import Table

from kvmesh_cli import engine_setup
from kvmesh_cli.provision import models, programs
from kvmesh_cli.sizing.release import NOT_INSTALLED, Release, read_release
from kvmesh_cli.tables import print_table
from kvmesh_worker.llama import flags
from kvmesh_worker.sizing import memory, standalone
from kvmesh_worker.sizing.machine import Machine, read_machine
from kvmesh_worker.sizing.model import read_model
from kvmesh_worker.sizing.plan import Plan, Reason, Wishes, plan
from kvmesh_worker.sizing.settings import HOST
from kvmesh_worker.store.store import DISK_SHARE


@dataclass(frozen=True)
class Store:
    size: int
    reason: str


@dataclass(frozen=True)
class Report:
    name: str
    machine: Machine
    plan: Plan
    command: list[str]
    # A standalone engine has no store, and flags of its own instead.
    store: Store | None = None
    decisions: tuple[standalone.Decision, ...] = ()

    @property
    def state_bytes(self) -> int:
        return memory.state_bytes(self.plan.settings, self.plan.context)

    @property
    def store_tokens(self) -> int | None:
        return self.store.size * self.plan.context // self.state_bytes if self.store else None

    @property
    def staging_bytes(self) -> int:
        return self.plan.staging_bytes if self.store else 0

    @property
    def reasons(self) -> list[Reason]:
        store = [Reason("store", self.store.reason)] if self.store else []
        return [*self.plan.reasons, *store, *(decision.reason for decision in self.decisions)]


def _release(given: str | None) -> Release:
    """A plan is not worth a download."""
    return read_release(programs.llama_server(given)) if given or shutil.which("llama-server") else NOT_INSTALLED


def for_kvmesh(options: engine_setup.EngineOptions, workers: int, data_dir: Path, cache_size: int | None) -> Report:
    user, model = flags.UserFlags(options.flags, os.environ), models.resolve(options.model or "")
    machine, release = read_machine(), _release(options.llama_server)
    wishes = engine_setup.read_wishes(options, user, workers)
    sizes = engine_setup.plan_engine(model.path, user, wishes, machine, release.build)
    launch = engine_setup.launch(release.program, model.path, model.name, user, sizes)
    command = launch.command(Path("engine.sock"), Path(), checkpoints=release.build.saves_checkpoints)
    if cache_size is None:
        disk = next(folder for folder in (data_dir, *data_dir.parents) if folder.exists())
        store = Store(int(shutil.disk_usage(disk).free * DISK_SHARE), f"a quarter of the free disk at {data_dir}")
    else:
        store = Store(cache_size, "--cache-size")
    return Report(model.name, machine, sizes, command, store)


def for_standalone(options: engine_setup.EngineOptions, workers: int, slot_dir: Path) -> Report:
    user, source = standalone.user_flags(options.flags, os.environ), models.resolve(options.model or "")
    machine, release, model = read_machine(), _release(options.llama_server), read_model(source.path)
    settings = replace(engine_setup.read_settings(model, user, machine), build=release.build).without_worker()
    given = Wishes(workers, options.slots, options.context, options.threads)
    sizes = standalone.explain(plan(settings, machine, standalone.wishes(user, given, model.trained_context)))
    cache = standalone.cache_ram(sizes, machine, user, "--cache-ram" in release.flags)
    slots = standalone.slot_save_path(sizes, user, "--slot-save-path" in release.flags, slot_dir, cache)
    if slots.value and (problem := _unusable(slot_dir)):
        slots = standalone.Decision(None, replace(slots.reason, text=f"cannot use {slot_dir}: {problem}", warning=True))
    command = standalone.command(release.program, source.path, sizes, user, (cache, slots))
    return Report(source.name, machine, sizes, command, decisions=(cache, slots))


def _unusable(folder: Path) -> str | None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        return error.strerror
    return None if os.access(folder, os.W_OK | os.X_OK) else "it is not writable"


def _available(report: Report) -> dict[str, int]:
    return {HOST: report.machine.memory} | {gpu.name: gpu.free for gpu in report.plan.settings.gpus}


def as_json(report: Report) -> dict[str, object]:
    sizes, settings, available = report.plan, report.plan.settings, _available(report)
    return {
        "model": report.name,
        "kind": settings.model.kind,
        "slots": sizes.slots,
        "context": sizes.context,
        "threads": sizes.threads,
        "key_type": settings.key_type,
        "value_type": settings.value_type,
        "gpu_layers": sizes.gpu_layers,
        "fits": sizes.fits,
        "kv_bytes_per_token": memory.token_bytes(settings),
        "kv_bytes": sizes.kv_bytes,
        "state_bytes": report.state_bytes,
        "total_bytes": sum(use.total for use in sizes.uses.values()),
        "peak_bytes": sum(use.peak for use in sizes.uses.values()),
        "staging_bytes": report.staging_bytes,
        "store_tokens": report.store_tokens,
        "devices": {
            name: asdict(use) | {"total": use.total, "peak": use.peak, "available": available[name]}
            for name, use in sizes.uses.items()
        },
        "reasons": [asdict(reason) for reason in report.reasons],
        "command": report.command,
    }


def mib(size: int) -> str:
    return f"{size / 2**20:,.1f}"


def _memory_table(report: Report) -> Table:
    table, uses = Table("Memory in MiB", box=None, pad_edge=False), report.plan.uses
    for name in uses:
        table.add_column(name, justify="right")
    labels = {"kv": "KV", "recurrent": "recurrent state", "compute": "compute buffers", "masks": "+ attention masks"}
    labels |= {"checkpoints": "+ checkpoints", "total": "total when running", "peak": "peak with full contexts"}
    parts = [field.name for field in fields(memory.Use)]
    parts.insert(parts.index("masks"), "total")
    for part in (*parts, "peak"):
        sizes = [getattr(use, part) for use in uses.values()]
        if any(sizes) or part in ("kv", "recurrent"):
            table.add_row(labels.get(part, part), *map(mib, sizes))
    if report.store:
        table.add_row("staging, at most", mib(report.staging_bytes))
    table.add_row("available", *map(mib, _available(report).values()))
    return table


def show(report: Report) -> None:
    sizes, settings = report.plan, report.plan.settings
    values = {
        "slots": sizes.slots,
        "context": f"{sizes.context:,}",
        "KV type": "/".join(dict.fromkeys((settings.key_type, settings.value_type))),
        "threads": sizes.threads,
        "GPU layers": f"{sizes.gpu_layers} of {len(settings.layer_bytes)}",
        "store": f"{report.store_tokens or 0:,} tokens",
    } | {decision.reason.topic: decision.value or "left out" for decision in report.decisions}
    print(
        f"{report.name}: {settings.model.kind}, {len(settings.model.layers)} layers. "
        f"KV: {memory.token_bytes(settings):,} bytes a token. A full slot's file: {mib(report.state_bytes)} MiB.\n"
    )
    print_table(_memory_table(report))
    print()
    for reason in report.reasons:
        print(f"{reason.topic:<17} {values.get(reason.topic, '')!s:<18} {'Warning: ' * reason.warning}{reason.text}")
    print(f"\n{shlex.join(report.command)}")
