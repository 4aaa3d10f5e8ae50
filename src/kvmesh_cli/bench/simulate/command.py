"""The `bench simulate` command."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from kvmesh.errors import SetupError
from kvmesh.tasks import interrupt_on_sigterm
from kvmesh_cli import options as o
from kvmesh_cli.options import option


class PolicyName(StrEnum):
    KVMESH = "kvmesh"
    LRU = "lru"
    AFFINITY = "affinity"
    LEAST_LOAD = "least-load"
    ROUND_ROBIN = "round-robin"


def _share(text: str) -> float:
    number = str(text).strip()
    try:
        share = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 < share < math.inf:
        raise typer.BadParameter(f"{text!r} is not a positive number such as 0.1 or 10%")
    return share


_TRACE = "A Mooncake .jsonl file, or kv-cache-tester's .json conversations: one, or a folder of them."
_DISK = "All workers' disk, as a share of the trace's distinct state."
_LOAD = "Time is scaled so that engines with perfect reuse would be this busy."
_CHECK = "Run a small slice on two real workers with --model, and simulate the same beside it."


def simulate(
    path: Annotated[Path, typer.Argument(parser=o.parse_path, metavar="TRACE", help=_TRACE)],
    engine_flags: o.EngineFlags = None,
    workers: Annotated[int | None, option("workers", "Simulated workers.", min=1, show_default="8")] = None,
    slots: Annotated[int, option("slots", "Slots a worker.", min=1)] = 4,
    disk: Annotated[
        float | None, option("disk", _DISK, parser=_share, metavar="SHARE", show_default="no limit")
    ] = None,
    load: Annotated[float, option("load", _LOAD, parser=_share, metavar="SHARE")] = 0.5,
    policies: Annotated[
        list[PolicyName] | None,
        option("policy", "What to run beside kvmesh; may be repeated.", case_sensitive=False, show_default="all"),
    ] = None,
    requests: Annotated[
        int | None, option("requests", "Replay only the first so many.", min=1, show_default="all; 100 in a check")
    ] = None,
    rates: Annotated[
        str | None,
        option(
            "rates", "A JSON file, or a running worker's address.", metavar="FILE|HOST:PORT", show_default="SmolLM2"
        ),
    ] = None,
    token: o.Token = None,
    token_file: o.TokenFile = None,
    tls_ca: o.TlsCa = None,
    check: Annotated[bool, option("check", _CHECK)] = False,
    model: o.Model = None,
    llama_server: o.LlamaServer = None,
    threads: o.Threads = None,
    as_json: Annotated[bool, option("json", "Print JSON.")] = False,
) -> None:
    """Replay a request trace through kvmesh's placement and eviction, on simulated workers."""
    from kvmesh_cli.bench.report import progress
    from kvmesh_cli.bench.simulate import figures
    from kvmesh_cli.bench.simulate.policies import POLICIES
    from kvmesh_cli.bench.simulate.rates import PUBLISHED, read_speeds, worker_speeds
    from kvmesh_cli.bench.simulate.replay import Fleet, Replay, quota_for, stretch_for
    from kvmesh_cli.bench.simulate.trace import read_trace

    if check and (workers or policies or rates):
        raise SetupError("--check has its own two workers: leave out --workers, --policy and --rates")
    if engine_flags and not check:
        raise SetupError(f"unexpected argument {engine_flags[0]!r}: give one trace; engine flags are for --check")
    trace, disk = read_trace(path), disk or math.inf
    if check:
        from kvmesh_cli import engine_setup
        from kvmesh_cli.bench.simulate.check import WORKERS, run_for_real, small_slice
        from kvmesh_cli.provision import programs

        interrupt_on_sigterm()
        trace = small_slice(trace, requests or 100)
        context = max(request.prompt_tokens + request.reply_tokens for request in trace) + 1
        flags = o.engine_flags(engine_flags)
        engine = engine_setup.EngineOptions(model, None, llama_server, slots, context, threads, flags)
        launch, _ = engine_setup.prepare(engine, WORKERS)
        real = uvloop.run(run_for_real(trace, launch, programs.redis_server(None), load, disk))
        simulated = Replay(real.fleet, POLICIES["kvmesh"]).run(real.trace, real.stretch)
        rows = figures.service_rows(trace, {"real": real.outcome, "simulated": simulated})
        figures.show("Real and simulated", rows, trace, real.fleet, real.stretch, as_json=as_json)
        return
    speeds, trace, workers = PUBLISHED, trace[:requests], workers or 8
    if rates and (o.parse_path(rates).exists() or ":" not in rates):
        speeds = read_speeds(o.parse_path(rates))
    elif rates:
        speeds = uvloop.run(worker_speeds(o.parse_address(rates), o.trust(token, token_file, None, None, tls_ca)))
    fleet = Fleet(workers, slots, speeds, quota_for(trace, speeds, disk) / workers)
    stretch, outcomes = stretch_for(trace, fleet, load), {}
    for name in dict.fromkeys([PolicyName.KVMESH, *(policies or PolicyName)]):
        progress(f"simulating {name}")
        outcomes[name.value] = Replay(fleet, POLICIES[name]).run(trace, stretch)
    rows = figures.service_rows(trace, outcomes) + figures.cache_rows(trace, outcomes)
    figures.show("Simulated", rows, trace, fleet, stretch, as_json=as_json)
