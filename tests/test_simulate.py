"""`kvmesh bench simulate`, on small seeded traces in both public formats."""

import json
import random
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from harness.processes import flags
from kvmesh.errors import SetupError
from kvmesh_cli.bench.simulate.command import simulate

REUSED, OF_CEILING, MEAN = "reused, of prompt tokens", "reused, of the ceiling", "first token, mean"
RATES = {"prefill": [0.001], "decode": 0.01, "save": 0, "restore": 0, "token_bytes": 1000}


def invoke(trace, *words, **options):
    (app := typer.Typer(rich_markup_mode=None)).command()(simulate)
    return CliRunner().invoke(app, [str(trace), *words, *flags(**options)], catch_exceptions=False)


def run(trace, *words, **options):
    report = json.loads(invoke(trace, "--json", *words, **options).stdout)
    return report | {row["measure"]: row["values"] for row in report["rows"]}


def line(seconds, hashes, reply=20):
    fields = {"input_length": 512 * len(hashes), "output_length": reply, "hash_ids": hashes}
    return json.dumps({"timestamp": 1000 * seconds, **fields})


def written(path, *lines):
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Prompts with one system prompt, of which a third begin a long conversation."""
    rng, lines = random.Random(1), []
    for number in range(100):
        seconds, hashes = 10 * number, [0]
        for _ in range(6 if number % 3 == 0 else 1):
            hashes = hashes + [rng.getrandbits(40) for _ in range(1 if len(hashes) > 1 else 5)]
            lines.append(line(seconds, hashes))
            seconds += rng.uniform(20, 80)
    return written(tmp_path_factory.mktemp("trace") / "chats.jsonl", *lines)


def test_with_ample_disk_kvmesh_reaches_the_ceiling_and_answers_soonest(chats):
    report = run(chats, workers=4, disk=1)
    assert report[OF_CEILING]["kvmesh"] > 95 > 80 > max(report[OF_CEILING][n] for n in ("least-load", "round-robin"))
    assert all(report[MEAN]["kvmesh"] < report[MEAN][name] for name in ("affinity", "least-load", "round-robin"))
    assert report["moved between workers"]["kvmesh"] > report["moved between workers"]["affinity"] == 0


def test_with_little_disk_kvmesh_keeps_within_it_and_beats_plain_lru(chats):
    report = run(chats, workers=2, slots=1, disk="10%", policy="lru")
    assert report[REUSED]["kvmesh"] > report[REUSED]["lru"]
    assert report["stored at the end"]["kvmesh"] * 1e9 <= 2 * report["disk_bytes_each"]


def test_a_replay_repeats_exactly_and_says_that_it_is_simulated(chats):
    first, second = (invoke(chats, workers=1000, requests=10, policy="affinity").stdout for _ in range(2))
    assert first == second
    assert first.startswith("Simulated: 10 requests")


def test_times_follow_the_given_rates_and_a_shared_prefix_is_computed_once(tmp_path):
    trace = written(tmp_path / "burst.jsonl", line(0, [1, 2, 3], reply=1), line(0, [1, 2, 4], reply=1))
    report = run(trace, workers=1, rates=written(tmp_path / "rates.json", json.dumps(RATES)), policy="kvmesh")
    assert report[REUSED]["kvmesh"] == pytest.approx(100 / 3)
    assert report[MEAN]["kvmesh"] == pytest.approx((1.536 + 2.048) / 2)


def test_hashes_are_local_to_a_conversations_file_and_a_turn_waits_for_the_last_reply(tmp_path):
    turns = [
        {"t": 0, "in": 650, "out": 101, "hash_ids": [*range(10)]},
        {"t": 0, "in": 1350, "out": 0, "hash_ids": [*range(21)]},
    ]
    for name in "ab":
        written(tmp_path / f"{name}.json", json.dumps({"block_size": 64, "requests": turns}))
    report = run(tmp_path, workers=2, load=0.01, rates=written(tmp_path / "rates", json.dumps(RATES)), policy="kvmesh")
    assert (report["reuse_ceiling"], report[OF_CEILING]["kvmesh"]) == (0.32, 100)
    assert report[MEAN]["kvmesh"] == pytest.approx((0.650 + 0.710) / 2)


def test_a_trace_saved_on_windows_gives_the_same_figures(tmp_path):
    lines = [line(0, [1, 2]), line(5, [1, 2, 3])]
    (tmp_path / "windows.jsonl").write_text("\r\n".join([*lines[::-1], "", ""]), "utf-8-sig")
    assert run(tmp_path / "windows.jsonl") == run(written(tmp_path / "clean.jsonl", *lines))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no requests"),
        (line(0, [1]) + '\n{"timestamp": 3}', "line 2, .* `input_length`"),
        (line(0, [1]).replace("512", "5000"), "line 1: 1 hashes do not fit a prompt of 5000"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(SetupError, match=cause):
        invoke(written(tmp_path / "bad.jsonl", text))


def test_bad_settings_are_refused_with_their_cause(chats, tmp_path):
    with pytest.raises(SetupError, match=r"does not hold rates: .*\$\.decode"):
        invoke(chats, rates=written(tmp_path / "rates.json", json.dumps(RATES | {"decode": -1})))
    for share in ("0", "nan", "half"):
        assert "is not a positive number" in invoke(chats, load=share).stderr


@pytest.mark.slow
def test_real_workers_reuse_what_the_simulator_says(chats, engine, model):
    command = "from kvmesh_cli.bench.simulate.command import simulate; import typer; typer.run(simulate)"
    options = flags(model=model, llama_server=engine, threads=1, slots=1, requests=10, load=2)
    rows = json.loads(subprocess.check_output([sys.executable, "-c", command, chats, "--check", "--json", *options]))[
        "rows"
    ]
    reused = next(row["values"] for row in rows if row["measure"] == REUSED)
    assert reused["real"] == pytest.approx(reused["simulated"], abs=5)
    assert reused["real"] > 50
