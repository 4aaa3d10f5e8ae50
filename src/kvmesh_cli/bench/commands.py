"""The `bench` commands."""

import signal
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import uvloop

from kvmesh.errors import SetupError
from kvmesh_cli import options as o
from kvmesh_cli.options import option


class Suite(StrEnum):
    ENGINE = "engine"
    MIX = "mix"
    TRANSFER = "transfer"
    LOOKUP = "lookup"


_SUITES = (
    "engine: first token and streaming beside bare llama-server. mix: agent workloads beside the limit and peers. "
    "transfer: state between two workers. lookup: the index."
)


def bench(
    engine_flags: o.EngineFlags = None,
    suite: Annotated[Suite, option("suite", _SUITES)] = Suite.ENGINE,
    model: o.Model = None,
    llama_server: o.LlamaServer = None,
    tokens: Annotated[
        int | None,
        option("tokens", "The prompt's length; in the mix, the shared prefix's.", min=64, show_default="4096; 1024"),
    ] = None,
    workers: Annotated[int, option("workers", "Engines in the mix.", min=1)] = 2,
    slots: Annotated[int, option("slots", "Slots an engine.", min=1)] = 2,
    threads: o.Threads = None,
    runs: Annotated[int, option("runs", "Samples of each measure, of which the median counts.", min=1)] = 5,
    seed: Annotated[int, option("seed", "Picks the text.")] = 1,
    sglang_router: Annotated[Path | None, o.path_option("sglang-router", "That program, to run it in the mix.")] = None,
    hearth: Annotated[Path | None, o.path_option("hearth", "hearth-llm's program, to run it in the mix.")] = None,
    as_json: Annotated[bool, option("json", "Print JSON.")] = False,
) -> None:
    """Measure kvmesh beside its alternatives, on your model and machine."""
    from kvmesh.folders import scratch_folder
    from kvmesh_cli import engine_setup
    from kvmesh_cli.bench import lookup, report, run
    from kvmesh_cli.provision import programs

    # So that SIGTERM cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    if hearth and workers != 1:
        raise SetupError("hearth-llm fronts one engine, so --hearth needs --workers 1")
    redis_server = programs.redis_server(None)
    if suite == Suite.LOOKUP:
        with scratch_folder() as folder:
            report.show(uvloop.run(lookup.measure(redis_server, folder, [2, 8, 32])), as_json=as_json)
        return
    engines = {Suite.ENGINE: 1, Suite.MIX: workers, Suite.TRANSFER: 2}[suite]
    tokens = tokens or (1024 if suite == Suite.MIX else 4096)
    # Room for the turns that follow the prompt.
    context = 3 * tokens + 512 if suite == Suite.MIX else tokens + tokens // 20 + 512 + 300 * runs
    engine = engine_setup.EngineOptions(
        model, None, llama_server, slots, context, threads, o.engine_flags(engine_flags)
    )
    settings = run.Bench(engine_setup.prepare(engine, engines)[0], redis_server, engines, tokens, runs, seed)
    if suite == Suite.MIX:
        rows = uvloop.run(run.mix(settings, sglang_router, hearth))
    else:
        rows = uvloop.run((run.first_token if suite == Suite.ENGINE else run.moving)(settings))
    report.show(rows, as_json=as_json)
