"""The probe's search, its verdicts on a scripted engine, and a memory limit on a real one."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from kvmesh_cli.engine_setup import EngineOptions, prepare
from kvmesh_cli.sizing.search import Trial, Verdict, bracket, estimate, next_context, resolution
from kvmesh_cli.sizing.trial import vram_of
from test_plan import GIB, machine, settings
from test_plan_engine import compute, kvmesh, llama_server, running
from tiny_models import tiny_model


def search(limit, guess, failure=Verdict.OUT_OF_MEMORY, most=400_000):
    trials, context = [], 2560
    while context:
        assert context <= most
        assert all(context != trial.context for trial in trials)
        trials.append(Trial("q8_0", context, Verdict.OK if context <= limit else failure))
        context = next_context(trials, most, guess)
    return trials


def doubling_launches(limit):
    """The search that doubles from 64,000 and then bisects to 8,000, with its baseline."""
    low, high, launches = 16384, 512_000, 1
    for context in (64_000, 128_000, 256_000):
        launches += 1
        if context > limit:
            high = context
            break
        low = context
    while high - low > 8000:
        launches, middle = launches + 1, (low + high) // 2 // 1024 * 1024
        low, high = (middle, high) if middle <= limit else (low, middle)
    return launches


@pytest.mark.parametrize("limit", [70_000, 100_000, 180_000, 350_000])
@pytest.mark.parametrize("error", [-3000, 0, 3000])
def test_a_close_estimate_halves_the_launches(limit, error):
    assert len(search(limit, limit + error)) == 3 <= doubling_launches(limit) / 2


@pytest.mark.parametrize("failure", [Verdict.OUT_OF_MEMORY, Verdict.SLOW])
@pytest.mark.parametrize("guess", [0, 20_000, 90_000, 110_000, 400_000])
@pytest.mark.parametrize("limit", [2600, 20_000, 100_000, 399_000])
def test_any_estimate_leads_to_the_limit(limit, guess, failure):
    trials = search(limit, guess, failure)
    best, failed = bracket(trials)
    assert best.context <= limit < failed.context <= best.context + resolution(best.context)
    assert len(trials) <= 16


def test_the_maximum_can_be_the_answer():
    assert [trial.context for trial in search(10**6, 10**6, most=50_001)] == [2560, 50_001]


def test_the_estimate_is_corrected_by_the_vram_that_the_engine_itself_used():
    rows = [["7", "20480"], ["8", "999"], ["7", "[N/A]"]]
    known = Trial("f16", 2560, Verdict.OK, memory_bytes=GIB, vram_bytes=vram_of({7}, rows))
    tokens = estimate(settings(host=machine(24576)), 65, 60 * GIB, known, 262144, full=False)
    assert tokens - 2560 == pytest.approx(4 * GIB / 262144, rel=0.02)


# Behaves as FAULT says above LIMIT tokens, and notes each launch.
SCRIPTED_ENGINE = """
import http.server, json, os, sys, time
if "--help" in sys.argv:
    sys.exit()
flag = dict(zip(sys.argv, sys.argv[1:]))
context, limit = int(flag["--ctx-size"]), int(os.environ["LIMIT"])
fault = os.environ["FAULT"] if context > limit else ""
with open(os.environ["LAUNCHES"], "a") as file:
    print(context, os.getpid(), file=file)
if os.environ["FAULT"] == "busy" and len(open(os.environ["LAUNCHES"]).readlines()) > 1:
    fault = "slow"
if fault == "allocation":
    sys.exit("cudaMalloc failed: out of memory")
if fault == "refusal":
    sys.exit("error: unknown model architecture")
if fault == "hang":
    time.sleep(600)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"default_generation_settings": {"n_ctx": limit if fault == "cap" else context}})

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("prompt", [])
        if fault == "late" and len(prompt) > limit:
            os.kill(os.getpid(), 9)
        speed = {"q8_0": 100, "q4_0": 30}[flag["--cache-type-k"]] * (0.4 if fault == "slow" else 1)
        answer = {"tokens": [1] * 32, "timings": {"predicted_n": 32, "predicted_per_second": speed}}
        self.answer(answer, 500 if prompt and fault == "answer" else 200)

    def answer(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

http.server.HTTPServer((flag["--host"], int(flag["--port"])), Handler).serve_forever()
"""


class Scripted:
    def __init__(self, folder):
        self.folder, self.model, self.program = folder, tiny_model(), folder / "engine"
        self.program.write_text(f"#!{sys.executable}\n{SCRIPTED_ENGINE}")
        self.program.chmod(0o755)
        self.words = ["probe", self.model, "--llama-server", self.program, "--json", "--kv-types", "q8_0"]
        self.words += ["--max-ctx", "4096", "--samples", "1"]

    def env(self, fault, limit=3500):
        files = {"LAUNCHES": str(self.folder / "launches"), "XDG_CACHE_HOME": str(self.folder)}
        return os.environ | files | {"FAULT": fault, "LIMIT": str(limit)}

    def probe(self, fault, *words):
        return json.loads(kvmesh(*self.words, *words, env=self.env(fault), check=True).stdout)["results"]

    def launches(self):
        (file := self.folder / "launches").touch()
        return [tuple(map(int, line.split())) for line in file.read_text().splitlines()]


@pytest.fixture
def scripted(tmp_path):
    return Scripted(tmp_path)


@pytest.mark.parametrize(
    ("fault", "words", "context", "limit"),
    [
        ("slow", [], 3072, "slow"),
        ("slow", ["--slow-share", "0.3"], 4096, None),
        ("allocation", [], 3072, "out of memory"),
        ("refusal", [], 3072, "failed"),
        ("answer", [], 3072, "failed"),
        ("late", [], 4096, None),
        ("late", ["--fill-context"], 3072, "out of memory"),
        ("cap", [], 3500, None),
    ],
)
def test_each_kind_of_failure_is_told_apart(scripted, fault, words, context, limit):
    result = scripted.probe(fault, *words)["q8_0"]
    assert (result["context"], result["limit"]) == (context, limit)
    assert result["steady"]


def test_each_type_is_compared_with_its_own_baseline(scripted):
    results = scripted.probe("", "--kv-types", "q8_0,q4_0")
    assert [(r["context"], r["baseline_tokens_per_second"]) for r in results.values()] == [(4096, 100), (4096, 30)]


def test_a_machine_that_got_busy_leaves_no_result(scripted):
    assert not scripted.probe("busy")["q8_0"]["steady"]
    assert not list(scripted.folder.glob("kvmesh/probes/*.json"))


def test_a_failed_baseline_fails_the_probe_with_the_engines_words(scripted):
    result = kvmesh(*scripted.words, env=scripted.env("refusal", limit=0))
    assert (result.returncode, len(scripted.launches())) == (1, 1)
    assert "unknown model architecture" in result.stderr


def test_ctrl_c_ends_the_engine_and_the_next_run_resumes(scripted):
    command = [sys.executable, "-m", "kvmesh_cli", *scripted.words]
    # A test run in the background inherits an ignored SIGINT.
    with subprocess.Popen(
        command, env=scripted.env("hang"), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as probe:
        while len(scripted.launches()) < 2:
            assert probe.poll() is None
            time.sleep(0.05)
        probe.send_signal(signal.SIGINT)
    assert probe.returncode == 130
    assert not psutil.pid_exists(scripted.launches()[1][1])
    assert scripted.probe("")["q8_0"]["context"] == 4096
    assert [context for context, _ in scripted.launches()] == [2304, 4096, 4096]


def test_up_uses_the_result_for_the_same_model_only(scripted, monkeypatch):
    other = tiny_model("lfm2")
    scripted.probe("allocation")
    monkeypatch.setenv("XDG_CACHE_HOME", str(scripted.folder))
    probed, unprobed = (
        prepare(EngineOptions(str(model), None, str(scripted.program), None, None, None, []), 1)[0]
        for model in (scripted.model, other)
    )
    assert (probed.slots, probed.context) == (1, 3072)
    assert probed.user.words == ("--cache-type-k", "q8_0", "--cache-type-v", "q8_0")
    assert unprobed.context > 3072


def test_direct_launches_confirm_the_context_found_under_a_memory_limit(tmp_path):
    limit, model, program = 160 << 20, tiny_model(), llama_server()
    words = ("--kv-types", "f16", "--fill", 600, "--slow-share", 0, "--memory-limit", limit, "--json", "--", "-t", 1)
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    found = json.loads(kvmesh("probe", model, "--llama-server", program, *words, env=env, check=True).stdout)
    context = found["results"]["f16"]["context"]
    assert found["results"]["f16"]["limit"] == "out of memory"
    assert found["launches"] <= doubling_launches(context) / 2

    def resident(tokens):
        command = [program, "-m", model, "-c", str(tokens), "-np", "1", "-t", "1", "--host", "engine.sock"]
        with running(command) as (engine, client, _):
            compute(client, 600)
            return engine.memory_info().rss

    assert resident(context) <= limit < resident(context + resolution(context))
