"""`kvmesh bench` runs and reports; what it measures depends on the machine, so only counts are checked."""

import json
import subprocess

import psutil
import pytest

from harness.processes import KVMESH, Process, alive, eventually, flags


@pytest.fixture
def bench(engine, model):
    def bench(*words, **options):
        command = [*KVMESH, "bench", "--json", *flags(model=model, llama_server=engine, threads=1, runs=1, **options)]
        return {
            row["measure"]: row["values"] for row in json.loads(subprocess.check_output([*command, *words]))["rows"]
        }

    return bench


@pytest.mark.slow
def test_first_tokens_are_timed_beside_the_bare_engine(bench):
    rows = bench(tokens=600)
    for case in ("cold", "in its slot", "beside a long prompt", "after a restart"):
        assert list(rows[f"first token, {case}"]) == ["kvmesh", "llama-server"]
    assert all(value > 0 for values in rows.values() for value in values.values())


@pytest.mark.slow
@pytest.mark.parametrize("order", ["--suite=mix", "--interleave"])
def test_on_the_mix_kvmesh_computes_no_more_than_the_limit(bench, tmp_path, order):
    rows = bench(order, tokens=600, plot=tmp_path / "mix.svg")
    tokens, disk = rows["the whole mix: computed"], rows["stored"]
    assert set(rows["the whole mix: failures"].values()) == {0}
    assert disk["its unique rows"] <= disk["kvmesh"] <= 1.25 * disk["its unique rows"] < disk["a snapshot a turn"] / 2
    early = rows["stored after the agents' workloads"]
    assert 0 < early["kvmesh"] < min(disk["kvmesh"], early["a snapshot a turn"] / 3)
    assert "after a restart" in (tmp_path / "mix.svg").read_text()
    assert tokens["kvmesh"] <= 1.05 * tokens["the limit"] < tokens["llama-server"] / 1.5


def test_any_endpoint_can_be_driven(bare):
    command = [*KVMESH, "bench", "--json", "--endpoint", f"{bare.url}/v1/", "--tokens=100", "--workers=1", "--slots=1"]
    rows = {row["measure"]: row["values"][bare.url] for row in json.loads(subprocess.check_output(command))["rows"]}
    assert rows["the whole mix: failures"] == 0 < rows["the whole mix: computed"]
    assert rows["the whole mix: p90 first token"] > 0


def test_streams_are_timed_through_a_router(bench):
    assert bench(suite="streams", streams=5)["5 streams: slowest"]["kvmesh"] > 0


def test_sigterm_ends_a_benchmark_that_a_script_runs_in_the_background(start, tmp_path):
    ignoring_sigint = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    bench = start(Process([*ignoring_sigint, *KVMESH, "bench", "--suite=streams", "--runs=300"], tmp_path / "log"))
    children = eventually(psutil.Process(bench.popen.pid).children)
    assert bench.stop() == 130
    assert not any(map(alive, children))


@pytest.mark.parametrize("suite", ["transfer", "lookup"])
@pytest.mark.slow
def test_the_parts_are_measured_beside_their_baselines(bench, suite):
    rows = bench(suite=suite, tokens=600)
    assert rows
    assert all(len(values) >= 2 and min(values.values()) >= 0 for values in rows.values())
