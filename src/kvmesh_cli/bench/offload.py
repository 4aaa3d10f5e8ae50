"""Streaming layers beside Accelerate's disk offload, at the same memory budget."""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

from kvmesh.errors import SetupError
from kvmesh_cli.bench.report import Row, progress
from kvmesh_cli.engine_command import limit_spinning, require_extra
from kvmesh_cli.provision import cache, safetensors_model

DTYPES = ("float32", "bfloat16")

# Given the prompt and how many tokens to generate, it calls back as each arrives.
Generate = Callable[[list[int], int, Callable[[], None]], None]


@dataclass(frozen=True)
class Trial:
    folder: Path
    files: list[Path]
    scratch: Path
    dtype: str
    budget: int | None
    """None keeps every weight resident."""
    threads: int | None
    runs: int
    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    first_token_ms: float
    peak_mb: float


def measure(
    model: str,
    budget: int | None,
    runs: int,
    threads: int | None = None,
    prompt_tokens: int = 64,
    new_tokens: int = 32,
) -> list[Row]:
    """Medians of `runs`, after one that warms up. Without a budget, each type gets a third of its weights."""
    require_extra("torch", "transformers")
    if not find_spec("accelerate"):
        raise SetupError("this benchmark compares with Accelerate: pip install accelerate")
    folder, files = safetensors_model.resolve(model)
    elements, rows = _elements(files), []
    cache.folder("bench").mkdir(parents=True, exist_ok=True)
    for dtype in DTYPES:
        share = budget or elements * (4 if dtype == "float32" else 2) // 3
        # Accelerate's files must be on a disk too, and the system's temporary folder is often in memory.
        with tempfile.TemporaryDirectory(dir=cache.folder("bench")) as scratch:
            streamed = Trial(folder, files, Path(scratch), dtype, share, threads, runs, prompt_tokens, new_tokens)
            resident, results = replace(streamed, budget=None), {}
            for name, load, trial in (
                ("kvmesh", _kvmesh, streamed),
                ("Accelerate", _transformers, streamed),
                ("kvmesh, resident", _kvmesh, resident),
                ("transformers, resident", _transformers, resident),
            ):
                progress(f"{dtype}: {name}")
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    results[name] = process.submit(_run, load, trial).result()
        setting = f"{dtype} in {share / 1e6:,.0f} MB"
        rows += [
            Row(f"{setting}: generation", "tokens/s", {n: r.tokens_per_second for n, r in results.items()}),
            Row(f"{setting}: first token", "ms", {n: r.first_token_ms for n, r in results.items()}),
            Row(f"{setting}: peak RSS", "MB", {n: r.peak_mb for n, r in results.items()}),
        ]
    return rows


def _elements(files: list[Path]) -> int:
    from safetensors import safe_open

    total = 0
    for file in files:
        with safe_open(file, "numpy") as tensors:
            total += sum(prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
    return total


def _run(load: Callable[[Trial], Generate], trial: Trial) -> Result:
    if load is _kvmesh:
        limit_spinning()
    import torch

    if trial.threads:
        torch.set_num_threads(trial.threads)
    generate = load(trial)
    prompt = [10 + position * 7 % 200 for position in range(trial.prompt_tokens)]

    def timed() -> tuple[float, float]:
        times = [time.perf_counter()]
        generate(prompt, trial.new_tokens, lambda: times.append(time.perf_counter()))
        return (len(times) - 2) / (times[-1] - times[1]), (times[1] - times[0]) * 1000

    timed()
    rates, waits = zip(*(timed() for _ in range(trial.runs)), strict=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Result(statistics.median(rates), statistics.median(waits), peak / 1e6)


def _kvmesh(trial: Trial) -> Generate:
    import torch

    from kvmesh_engine.config import StreamConfig
    from kvmesh_engine.conversations import Conversations
    from kvmesh_engine.decoder import Decoder
    from kvmesh_engine.protocol import Request, Reset
    from kvmesh_engine.sampling import Sampling

    config = StreamConfig(memory_budget=trial.budget, mode="auto" if trial.budget else "full", verify_devices=False)
    engine = Conversations(Decoder(trial.folder, trial.files, config, getattr(torch, trial.dtype)), 1, [])

    def generate(prompt: list[int], count: int, arrived: Callable[[], None]) -> None:
        for command in (Request("", prompt, count, Sampling(), frozenset()), Reset("")):
            engine.answer(command, lambda _line: arrived())

    return generate


def _transformers(trial: Trial) -> Generate:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    offload = {"device_map": "auto", "max_memory": {"cpu": trial.budget}, "offload_folder": trial.scratch}
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        trial.folder, dtype=getattr(torch, trial.dtype), **(offload if trial.budget else {})
    )

    # A bare loop, so that the work which transformers' `generate` adds to each token is not held against Accelerate.
    def generate(prompt: list[int], count: int, arrived: Callable[[], None]) -> None:
        ids, kv = torch.tensor([prompt]), transformers.DynamicCache(config=model.config)
        with torch.inference_mode():
            for _ in range(count):
                ids = model(ids, cache=kv, logits_to_keep=1).logits.argmax(-1)
                arrived()

    return generate
