"""`kvmesh probe`: searches each KV type by real launches, and reports what it found."""

import asyncio
import os
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rich.table import Table

from kvmesh.errors import SetupError
from kvmesh_cli import engine_setup
from kvmesh_cli.provision import cache, models, programs
from kvmesh_cli.sizing import saved, search
from kvmesh_cli.sizing.planning import mib
from kvmesh_cli.sizing.release import read_release
from kvmesh_cli.sizing.search import Trial
from kvmesh_cli.sizing.trial import Method, generated_tokens, run_trial
from kvmesh_cli.tables import print_table
from kvmesh_worker.llama import flags
from kvmesh_worker.sizing.machine import read_machine
from kvmesh_worker.sizing.memory import CONTEXT_STEP
from kvmesh_worker.sizing.model import read_model
from kvmesh_worker.sizing.plan import Measured, Wishes, plan, with_kv_type
from kvmesh_worker.sizing.settings import Settings, check_kv_type

_OWN_OPTIONS = {
    flags.CONTEXT: "use --max-ctx",
    flags.KEY_TYPE: "use --kv-types",
    flags.VALUE_TYPE: "use --kv-types",
    flags.SLOTS: "it measures one slot",
}


@dataclass(frozen=True)
class ProbeOptions:
    model: str
    llama_server: str | None
    flags: list[str]
    kv_types: str
    max_context: int | None
    fill: int
    fill_context: bool
    samples: int
    slow_share: float
    memory_limit: int | None
    timeout: float
    restart: bool


@dataclass(frozen=True)
class Outcome:
    fill: int
    # For each KV type, beginning with its baseline.
    trials: dict[str, list[Trial]]
    # The baseline again, for types whose search ended at a slow context.
    controls: dict[str, Trial]
    results_file: Path

    def steady(self, kv_type: str) -> bool:
        return kv_type not in self.controls or self.controls[kv_type].works

    @property
    def found(self) -> bool:
        return any(trials[0].works for trials in self.trials.values())


@dataclass(frozen=True)
class _Search:
    method: Method
    settings: Settings
    gpu_layers: int
    memory: int
    least: int
    most: int
    # Holds the engines' logs, and the trials of an unfinished probe.
    folder: Path

    @property
    def journal(self) -> Path:
        return self.folder / "trials.json"

    def next_context(self, trials: list[Trial]) -> int | None:
        if not trials:
            return self.least
        if not (best := search.bracket(trials)[0]):
            return None
        settings = with_kv_type(self.settings, best.kv_type)
        guess = search.estimate(settings, self.gpu_layers, self.memory, best, self.most, full=self.method.fill_context)
        return search.next_context(trials, self.most, guess)

    def launch(self, kv_type: str, context: int, baseline: float, label: str) -> Trial:
        print(f"{kv_type} at {context:,} tokens{label}: ", end="", file=sys.stderr, flush=True)
        log = self.folder / f"{kv_type}-{context}.log"
        trial = asyncio.run(run_trial(self.method, kv_type, context, baseline, log))
        print(_describe(trial), file=sys.stderr)
        return trial

    def run(self, kv_type: str, journal: list[Trial]) -> list[Trial]:
        while context := self.next_context(trials := [trial for trial in journal if trial.kv_type == kv_type]):
            baseline, label = (trials[0].tokens_per_second, "") if trials else (0, " (baseline)")
            journal.append(self.launch(kv_type, context, baseline, label))
            saved.write(self.journal, journal)
        return trials


def _describe(trial: Trial) -> str:
    speed = f", {trial.tokens_per_second:,.1f} tokens/s" if trial.tokens_per_second else ""
    vram = f", {mib(trial.vram_bytes)} MiB of VRAM" if trial.vram_bytes else ""
    return f"{trial.verdict}{speed}, {mib(trial.memory_bytes)} MiB{vram}" + (trial.detail and f" ({trial.detail})")


def probe(options: ProbeOptions) -> Outcome:
    names = options.kv_types.lower().replace(",", " ").split() or [options.kv_types]
    kv_types = list(map(check_kv_type, dict.fromkeys(names)))
    user = flags.UserFlags(options.flags, os.environ)
    for option, remedy in _OWN_OPTIONS.items():
        if user.on_command_line(option):
            raise SetupError(f"the probe sets the engine flag {option.flags[-1]} itself: {remedy}")
    path, machine = models.resolve(options.model).path, read_machine()
    settings = engine_setup.read_settings(read_model(path), user, machine)
    most, room = options.max_context or settings.model.trained_context, generated_tokens(options.samples)
    if (fill := min(options.fill, min(most, settings.model.trained_context) - room)) < 1:
        raise SetupError(f"{options.samples} samples need a context of more than {room} tokens")
    least = min(most, -(-(fill + room) // CONTEXT_STEP) * CONTEXT_STEP)
    release = read_release(programs.llama_server(options.llama_server))
    settings = replace(settings, build=release.build).without_worker()
    sizes = plan(replace(settings, types_given=True), machine, Wishes(slots=1, context=least))
    # Left to itself, the engine would make room for a longer context by moving layers to the host.
    layers = ("--n-gpu-layers", sizes.gpu_layers) if settings.gpus and settings.gpu_layers is None else ()
    words = (release.program, "--model", path, "--threads", sizes.threads, "--parallel", 1, "--cache-ram", 0, *layers)
    method = Method(
        command=tuple(map(str, (*words, *user.words))),
        environment=user.environment,
        fill=fill,
        fill_context=options.fill_context,
        samples=options.samples,
        slow_share=options.slow_share,
        memory_limit=options.memory_limit,
        timeout=options.timeout,
    )
    subject = saved.subject(path, settings, machine)
    variables = sorted(item for item in user.environment.items() if item[0].startswith(("LLAMA_", "GGML_")))
    run = cache.key(replace(options, kv_types="", restart=False), release.program.stat().st_mtime_ns, variables)
    memory = min(machine.memory, options.memory_limit or machine.memory)
    searcher = _Search(method, settings, sizes.gpu_layers, memory, least, most, saved.path(f"{subject}-{run}"))
    searcher.folder.mkdir(parents=True, exist_ok=True)
    journal = [] if options.restart else saved.read(searcher.journal, list[Trial])
    print(f"Timing with {fill:,} tokens filled. The engines' logs are in {searcher.folder}", file=sys.stderr)
    if journal:
        print(f"Resuming after {len(journal)} launches; --restart would discard them.", file=sys.stderr)
    outcome = Outcome(fill, {}, {}, saved.results_path(subject))
    for kv_type in kv_types:
        trials = outcome.trials[kv_type] = searcher.run(kv_type, journal)
        best, failure = search.bracket(trials)
        if failure and failure.verdict == search.Verdict.SLOW:
            # A machine that got busy makes every context look slow, and `up` must not inherit that.
            outcome.controls[kv_type] = searcher.launch(kv_type, least, trials[0].tokens_per_second, " (control)")
        if not outcome.steady(kv_type):
            print(f"The baseline has slowed too, so {kv_type} is not saved: probe an idle machine.", file=sys.stderr)
        elif best:
            saved.write_result(subject, Measured(kv_type, best.context, is_limit=failure is not None))
    searcher.journal.unlink()
    return outcome


def _limit(trials: list[Trial]) -> str:
    failure = search.bracket(trials)[1]
    if failure:
        return f"{failure.verdict} at {failure.context:,}"
    return "the engine's cap" if trials[-1].verdict == search.Verdict.CAPPED else "the most that was asked"


def as_json(outcome: Outcome) -> dict[str, object]:
    results, summary = {}, {}
    for kv_type, trials in outcome.trials.items():
        best, failure = search.bracket(trials)
        context, speed, vram = (best.context, best.tokens_per_second, best.vram_bytes) if best else (0, 0, 0)
        summary[kv_type] = {"ctx": context, "tps": speed, "vram": vram >> 20}
        results[kv_type] = {
            "context": context,
            "tokens_per_second": speed,
            "baseline_tokens_per_second": trials[0].tokens_per_second,
            "limit": failure and failure.verdict,
            "steady": outcome.steady(kv_type),
            "trials": [asdict(trial) for trial in trials],
        }
    first = next(iter(outcome.trials.values()))[0]
    return {
        "fill": outcome.fill,
        "launches": sum(map(len, outcome.trials.values())) + len(outcome.controls),
        "results": results,
        # For scripts that read the output of the maximum-context probe which this command replaces.
        "basis_tps": first.tokens_per_second,
        "basis_ctx": first.context,
        "ergebnisse": summary,
    }


def show(outcome: Outcome) -> None:
    table = Table("KV type", box=None, pad_edge=False)
    for title in ("context", "tokens/s", "of baseline", "RAM MiB", "VRAM MiB"):
        table.add_column(title, justify="right")
    table.add_column("limited by")
    for kv_type, trials in outcome.trials.items():
        cells = ["none", "", "", "", ""]
        if best := search.bracket(trials)[0]:
            speed, full = best.tokens_per_second, best.full_tokens_per_second
            speeds = f"{speed:,.1f}" + (f" ({full:,.1f} full)" if full else "")
            share = f"{speed / trials[0].tokens_per_second:.0%}"
            cells = [f"{best.context:,}", speeds, share, mib(best.memory_bytes), mib(best.vram_bytes)]
        table.add_row(kv_type, *cells, _limit(trials) if outcome.steady(kv_type) else "a busy machine")
    print_table(table)
    if outcome.results_file.exists():
        print(f"\n`kvmesh up` and `kvmesh plan` use saved results until you delete {outcome.results_file}")
