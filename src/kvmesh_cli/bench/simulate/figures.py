"""What a replay shows, as rows of a report."""

import math
from collections.abc import Callable
from statistics import mean

import msgspec
import numpy as np

from kvmesh_cli.bench import report
from kvmesh_cli.bench.report import Row
from kvmesh_cli.bench.simulate.replay import Fleet, Outcome
from kvmesh_cli.bench.simulate.trace import Request, ceiling


def _row(measure: str, unit: str, outcomes: dict[str, Outcome], figure: Callable[[Outcome], float]) -> Row:
    return Row(measure, unit, {name: float(figure(outcome)) for name, outcome in outcomes.items()})


def service_rows(trace: list[Request], outcomes: dict[str, Outcome]) -> list[Row]:
    tokens = sum(request.prompt_tokens for request in trace)
    return [
        _row("reused, of prompt tokens", "%", outcomes, lambda o: 100 * o.reused_tokens / tokens),
        _row("first token, mean", "s", outcomes, lambda o: mean(o.first_token_seconds)),
        _row("first token, median", "s", outcomes, lambda o: np.quantile(o.first_token_seconds, 0.5)),
        _row("first token, p90", "s", outcomes, lambda o: np.quantile(o.first_token_seconds, 0.9)),
    ]


def cache_rows(trace: list[Request], outcomes: dict[str, Outcome]) -> list[Row]:
    reusable = sum(request.reusable for request in trace)
    return [
        _row("reused, of the ceiling", "%", outcomes, lambda o: 100 * o.reused_tokens / reusable if reusable else 100),
        _row("moved between workers", "GB", outcomes, lambda o: o.moved_bytes / 1e9),
        _row("stored at the end", "GB", outcomes, lambda o: o.stored_bytes / 1e9),
    ]


def show(title: str, rows: list[Row], trace: list[Request], fleet: Fleet, stretch: float, *, as_json: bool) -> None:
    disk = None if math.isinf(fleet.quota) else int(fleet.quota)
    if as_json:
        replayed = {"title": title, "requests": len(trace), "reuse_ceiling": ceiling(trace), "time_factor": stretch}
        workers = {"workers": fleet.workers, "slots": fleet.slots, "disk_bytes_each": disk, "rates": fleet.speeds}
        print(msgspec.json.format(msgspec.json.encode({**replayed, **workers, "rows": rows})).decode())
        return
    space = "unlimited" if disk is None else f"{disk / 1e9:,.4g} GB"
    print(f"{title}: {len(trace):,} requests, of whose prompt tokens at most {ceiling(trace):.1%} can be reused.")
    print(f"Workers: {fleet.workers:,}. Slots each: {fleet.slots}. Disk each: {space}. Times scaled by {stretch:.3g}.")
    report.show(rows, as_json=False)
