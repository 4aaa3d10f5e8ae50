"""The workers that `kvmesh up` starts: each one's folder and options."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from rich.filesize import decimal

from kvmesh_worker.attach.remote import Front, Target
from kvmesh_worker.llama.flags import Launch
from kvmesh_worker.pipe.start import Program
from kvmesh_worker.sizing.plan import Plan


@dataclass(frozen=True)
class Crew:
    models: str
    summary: str
    # The options of `kvmesh worker`, by the name of the worker's folder.
    workers: Mapping[str, Mapping[str, object]]
    engine_flags: Sequence[str] = ()


def private(launch: Launch, plan: Plan, count: int) -> Crew:
    options = {
        "model": launch.model,
        "alias": launch.alias,
        "llama-server": launch.program,
        "slots": launch.slots,
        "ctx": launch.context,
        "threads": launch.threads,
        "staging-size": plan.staging_bytes,
    }
    summary = (
        f"Starting {launch.alias} with --workers {count} --slots {plan.slots} --ctx {plan.context} "
        f"--threads {plan.threads} ({decimal(plan.kv_bytes)} of KV cache a worker)."
    )
    return Crew(launch.alias, summary, {str(number): options for number in range(count)}, launch.user.words)


def piped(program: Program, count: int) -> Crew:
    options = {
        "engine-command": shlex.join(program.command),
        "tokenizer": program.tokenizer,
        "alias": program.alias,
        "slots": program.slots,
        "ctx": program.context,
        "threads": program.threads,
        "request-timeout": program.timeout,
    }
    summary = f"Starting {program.alias} on subprocess engines with --workers {count} --threads {program.threads}."
    return Crew(program.alias, summary, {str(number): options for number in range(count)})


def attached(targets: Sequence[Target]) -> Crew:
    servers, workers = {target.url: target.front for target in targets}, {}
    for target in targets:
        number, model = list(servers).index(target.url), None if target.front == Front.DIRECT else target.model
        workers[f"{number}-{quote(model, safe='')}" if model else str(number)] = {
            "attach": target.url,
            "model": model,
            "alias": target.alias or None,
            "slot-dir": target.slot_dir,
            "slots": target.slots,
            "request-timeout": target.timeout,
        }
    models = ", ".join(dict.fromkeys(target.alias or target.model for target in targets))
    return Crew(models, f"Attaching to {', '.join(f'{front} at {url}' for url, front in servers.items())}.", workers)
