"""The fixtures that tests share."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("harness")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

from harness import programs  # noqa: E402
from harness.conversations import Ledger  # noqa: E402
from harness.fleet import Fleet  # noqa: E402
from harness.processes import BareEngine, Redis, Up  # noqa: E402
from tiny_models import tiny_model  # noqa: E402


def pytest_configure():
    # The tests start some thousand Python processes, each of which would compile its modules again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # In each that imports NumPy, further threads would spin for a tenth of a second.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def engine():
    return programs.llama_server()


@pytest.fixture(scope="session")
def redis_program():
    return programs.redis_server()


@pytest.fixture(scope="session")
def model():
    return tiny_model()


@contextmanager
def _starter():
    started = []

    def start(process):
        started.append(process.start())
        return process

    try:
        yield start
    finally:
        for process in reversed(started):
            process.stop()
    for process in started:
        assert "Traceback" not in process.log.read_text(errors="replace")


@pytest.fixture
def start():
    """Starts a process that is stopped after the test, and whose log must then have no traceback."""
    with _starter() as start:
        yield start


@pytest.fixture(scope="module")
def start_for_module():
    with _starter() as start:
        yield start


@pytest.fixture(scope="session")
def bare(engine, model, tmp_path_factory):
    with _starter() as start:
        yield start(BareEngine(engine, model, tmp_path_factory.mktemp("bare"))).ready()


@pytest.fixture
def ledger(bare):
    return Ledger(bare)


@pytest.fixture
def redis(start, redis_program, tmp_path):
    return start(Redis(redis_program, tmp_path)).ready()


@pytest.fixture(scope="session")
def small(engine, model, redis_program):
    """Options for a small `kvmesh up`."""
    return {
        "model": model,
        "llama_server": engine,
        "redis_server": redis_program,
        "slots": 2,
        "ctx": 4096,
        "threads": 1,
    }


@pytest.fixture
def up(start, small, tmp_path):
    def up(*engine_flags, folder: Path = tmp_path, **options):
        return start(Up(folder, *engine_flags, **(small | options))).ready()

    return up


@pytest.fixture
def fleet_with(start, small, redis, tmp_path):
    worker_options = {name: value for name, value in small.items() if name != "redis_server"} | {"ctx": 16384}
    return lambda **options: Fleet(start, tmp_path, redis, worker_options, **options)


@pytest.fixture
def fleet(fleet_with):
    """Redis and an indexer, to which a test adds workers and routers."""
    return fleet_with()
