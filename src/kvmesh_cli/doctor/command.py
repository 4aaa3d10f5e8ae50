"""From the options of `up` to a trial and a report for each model."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import uvloop
from platformdirs import user_data_path

from kvmesh.errors import ApiError, SetupError
from kvmesh.logs import configure_logs
from kvmesh_cli import options as o
from kvmesh_cli.doctor.report import report, works
from kvmesh_cli.doctor.trial import run_trial
from kvmesh_cli.engine_choice import Choice
from kvmesh_worker.engine import EngineDown, StateRefused


def run(given: Mapping[str, Any]) -> bool:
    """Returns whether the cache works for every model."""
    configure_logs("doctor", o.Level.WARNING if given["log_level"] == o.Level.INFO else given["log_level"])
    sources, staging = Choice.of(given["engines"], given["workers"], os.environ).sources()
    staging = staging if given["staging_size"] is None else given["staging_size"]
    # On the disk that the real store would use, for its speed and its free space.
    data_dir: Path = given["data_dir"] or user_data_path("kvmesh")
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    verdicts = []
    for source in sources:
        with tempfile.TemporaryDirectory(prefix="doctor-", dir=data_dir) as folder:
            try:
                found = uvloop.run(run_trial(source, Path(folder), given["cache_size"], staging))
            except (ApiError, EngineDown, StateRefused) as error:
                cause = error.message if isinstance(error, ApiError) else error
                raise SetupError(f"the trial failed: {cause}") from None
        print(report(found), end="\n" if source is sources[-1] else "\n\n", flush=True)
        verdicts.append(works(found))
    return all(verdicts)
