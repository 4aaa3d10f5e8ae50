"""`kvmesh bench`."""

import importlib.util
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import uvloop

from kvmesh.errors import SetupError
from kvmesh.tasks import interrupt_on_sigterm
from kvmesh_cli import options as o
from kvmesh_cli.options import option
from kvmesh_cli.urls import base_url


class Suite(StrEnum):
    ENGINE = "engine"
    ATTACH = "attach"
    MIX = "mix"
    TRANSFER = "transfer"
    LOOKUP = "lookup"
    STREAMS = "streams"
    FEATURES = "features"
    OFFLOAD = "offload"


_SUITES = (
    "engine: first token and streaming beside bare llama-server. attach: the same with --attach. "
    "mix: agent workloads beside the limit and peers. transfer: state between two workers. lookup: the index. "
    "streams: one router under load. features: every dialect, query and command. "
    "offload: `kvmesh engine` beside Accelerate."
)


def bench(
    engine_flags: o.EngineFlags = None,
    suite: Annotated[Suite | None, option("suite", _SUITES, show_default="engine; mix with --endpoint")] = None,
    model: o.Model = None,
    llama_server: o.LlamaServer = None,
    tokens: Annotated[
        int | None,
        option("tokens", "The prompt's length; in the mix, the shared prefix's.", min=64, show_default="4096; 1024"),
    ] = None,
    workers: Annotated[int, option("workers", "Engines in the mix.", min=1)] = 2,
    slots: Annotated[int, option("slots", "Slots an engine.", min=1)] = 2,
    threads: o.Threads = None,
    streams: Annotated[int, option("streams", "Streams through the router.", min=1)] = 200,
    memory_budget: Annotated[
        int | None,
        option("memory-budget", "For offload.", parser=o.parse_size, metavar="SIZE", show_default="a third"),
    ] = None,
    turns: Annotated[int, option("turns", "In the mix, the rounds in which agents take turns.", min=1)] = 2,
    interleave: Annotated[
        bool,
        option(
            "interleave",
            "In the mix, start all systems at once and give each request to them in turn, with pauses. "
            "For a machine whose speed drifts; needs memory for all their engines.",
        ),
    ] = False,
    runs: Annotated[
        int | None,
        option(
            "runs", "Samples of each measure, of which the median counts. Mixes are pooled.", min=1, show_default="5; 1"
        ),
    ] = None,
    seed: Annotated[int, option("seed", "Picks the text.")] = 1,
    sglang_router: Annotated[Path | None, o.path_option("sglang-router", "That program, to run it in the mix.")] = None,
    hearth: Annotated[Path | None, o.path_option("hearth", "hearth-llm's program, to run it in the mix.")] = None,
    endpoint: Annotated[
        str | None,
        option("endpoint", "Start nothing; run the mix on this OpenAI server.", parser=base_url, metavar="URL"),
    ] = None,
    endpoint_key: Annotated[str | None, option("endpoint-key", "That server's API key.", metavar="KEY")] = None,
    plot_file: Annotated[Path | None, o.path_option("plot", "Also draw bars, into a .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, option("json", "Print JSON.")] = False,
) -> None:
    """Measure kvmesh beside its alternatives, on your model and machine. See also `kvmesh bench simulate`."""
    from kvmesh.folders import scratch_folder
    from kvmesh_cli import engine_setup
    from kvmesh_cli.bench import lookup, report, run, workloads
    from kvmesh_cli.bench import streams as streaming
    from kvmesh_cli.provision import programs

    interrupt_on_sigterm()
    mixes = endpoint or hearth or sglang_router or interleave
    suite = suite or (Suite.MIX if mixes else Suite.ENGINE)
    if suite != Suite.MIX and mixes:
        raise SetupError("--endpoint, --hearth, --interleave and --sglang-router belong to --suite mix")
    if endpoint and interleave:
        raise SetupError("--endpoint drives one server, so there is nothing to --interleave")
    if hearth and workers != 1:
        raise SetupError("hearth-llm fronts one engine, so --hearth needs --workers 1")
    if plot_file:
        if not importlib.util.find_spec("matplotlib"):
            raise SetupError("--plot needs matplotlib: install kvmesh with the extra `plot`")
        from kvmesh_cli.bench import plot

        plot.check(plot_file)
    tokens = tokens or (1024 if suite == Suite.MIX else 4096)
    runs = runs or (1 if suite == Suite.MIX else 5)
    if endpoint:
        shape = workloads.Shape(tokens, workers * slots, turns)
        rows = uvloop.run(run.endpoint(endpoint, endpoint_key, model, shape, runs, seed))
    elif suite == Suite.OFFLOAD:
        from kvmesh_cli.bench import offload

        rows = offload.measure(model or "", memory_budget, runs, threads)
    elif suite in (Suite.LOOKUP, Suite.STREAMS):
        redis_server = programs.redis_server(None)
        with scratch_folder() as folder:
            if suite == Suite.LOOKUP:
                rows = uvloop.run(lookup.measure(redis_server, folder, [2, 8, 32]))
            else:
                rows = uvloop.run(streaming.measure(redis_server, folder, streams, seconds=2 * runs))
    else:
        engines = {Suite.MIX: workers, Suite.TRANSFER: 2}.get(suite, 1)
        # Room for the turns that follow the prompt.
        later = tokens * (turns + 6) // 4 + 64 * turns if suite == Suite.MIX else tokens // 20 + 300 * runs
        context = tokens + later + 512
        flags = o.engine_flags(engine_flags)
        engine = engine_setup.EngineOptions(model, None, llama_server, slots, context, threads, flags)
        launch, _ = engine_setup.prepare(engine, engines)
        settings = run.Bench(launch, programs.redis_server(None), engines, tokens, runs, seed)
        if suite == Suite.MIX:
            rows = uvloop.run(run.mix(settings, turns, sglang_router, hearth, interleave=interleave))
        elif suite in (Suite.ENGINE, Suite.ATTACH):
            rows = uvloop.run(run.first_token(settings, attached=suite == Suite.ATTACH))
        else:
            rows = uvloop.run((run.moving if suite == Suite.TRANSFER else run.features)(settings))
    report.show(rows, as_json=as_json)
    if plot_file:
        plot.draw(rows, plot_file)
