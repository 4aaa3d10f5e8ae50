"""The two commands' options. Each imports its work when it runs, so that `--help` starts quickly."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_data_path

from kvmesh.errors import SetupError
from kvmesh_cli import options as o
from kvmesh_cli.options import option

Model = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="A GGUF file, a folder, or OWNER/NAME[:QUANT] on Hugging Face.")
]
NamedModel = Annotated[str | None, option("model", "In place of MODEL.")]
Json = Annotated[bool, option("json", "Print JSON.")]


def _model_and_flags(first: str | None, rest: list[str] | None, named: str | None) -> tuple[str, list[str]]:
    if first and not first.startswith("-"):
        return first, o.engine_flags(rest)
    if not named:
        raise SetupError("name the model, before any engine flags: a GGUF file, a folder, or OWNER/NAME[:QUANT]")
    return named, o.engine_flags([first, *(rest or ())] if first else rest)


def plan(
    model: Model = None,
    engine_flags: o.EngineFlags = None,
    named_model: NamedModel = None,
    ctx: o.Context = None,
    slots: o.Slots = None,
    threads: o.Threads = None,
    workers: Annotated[int, option("workers", "Engines that share this machine.", min=1)] = 1,
    data_dir: Annotated[
        Path | None, o.path_option("data-dir", "Where the cache is kept.", "DIR", show_default="your data folder")
    ] = None,
    cache_size: o.CacheSize = None,
    llama_server: Annotated[str | None, option("llama-server", "The engine.", show_default="on PATH")] = None,
    standalone: Annotated[bool, option("standalone", "Plan a llama-server that runs without kvmesh.")] = False,
    slot_dir: Annotated[
        Path | None,
        o.path_option("slot-dir", "A standalone engine's slot files.", "DIR", show_default="in the data folder"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show where a model's memory goes, the sizes that fit this machine, and why."""
    from kvmesh_cli.engine_setup import EngineOptions
    from kvmesh_cli.sizing import planning

    model, flags = _model_and_flags(model, engine_flags, named_model)
    engine = EngineOptions(model, None, llama_server, slots, ctx, threads, flags)
    data_dir = data_dir or user_data_path("kvmesh")
    if standalone:
        report = planning.for_standalone(engine, workers, slot_dir or data_dir / "slots")
    else:
        report = planning.for_kvmesh(engine, workers, data_dir, cache_size)
    if as_json:
        print(json.dumps(planning.as_json(report), indent=2))
    else:
        planning.show(report)


def probe(
    model: Model = None,
    engine_flags: o.EngineFlags = None,
    named_model: NamedModel = None,
    kv_types: Annotated[str, option("kv-types", "The KV types to try, separated by commas.")] = "q8_0,q5_1,q4_0",
    max_ctx: Annotated[
        int | None, option("max-ctx", "The longest context to try.", min=1, show_default="the trained context")
    ] = None,
    fill: Annotated[int, option("fill", "Tokens in the context while its speed is measured.", min=1)] = 2048,
    fill_context: Annotated[bool, option("fill-context", "Then fill the whole context, which must work too.")] = False,
    samples: Annotated[int, option("samples", "Timings a launch, after one to warm up.", min=1)] = 3,
    slow_share: Annotated[
        float, option("slow-share", "Under this share of the baseline's speed is slow.", min=0, max=1)
    ] = 0.5,
    memory_limit: Annotated[
        int | None,
        option("memory-limit", "The most resident memory for the engine.", parser=o.parse_size, metavar="SIZE"),
    ] = None,
    timeout: Annotated[float, option("timeout", "Seconds for the engine to start, and for each answer.", min=1)] = 600,
    restart: Annotated[bool, option("restart", "Discard the launches of an interrupted probe.")] = False,
    llama_server: o.LlamaServer = None,
    as_json: Json = False,
) -> None:
    """Find by real launches the longest context that starts, answers and keeps its speed."""
    from kvmesh_cli.sizing import probe

    model, flags = _model_and_flags(model, engine_flags, named_model)
    options = probe.ProbeOptions(
        model=model,
        llama_server=llama_server,
        flags=flags,
        kv_types=kv_types,
        max_context=max_ctx,
        fill=fill,
        fill_context=fill_context,
        samples=samples,
        slow_share=slow_share,
        memory_limit=memory_limit,
        timeout=timeout,
        restart=restart,
    )
    try:
        outcome = probe.probe(options)
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes from here.", file=sys.stderr)
        raise typer.Exit(130) from None
    if as_json:
        print(json.dumps(probe.as_json(outcome), indent=2))
    else:
        probe.show(outcome)
    if not outcome.found:
        raise SetupError("no KV type works even at the baseline's context")
