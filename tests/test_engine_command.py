"""`kvmesh engine` as a process, and on a real model."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from engine_tools import Decoder, StreamConfig, close, prompt, resolve, torch, transformers
from kvmesh_cli.provision.models import DEMO_MODEL
from tiny_safetensors import tiny_safetensors

ENGINE = [sys.executable, "-m", "kvmesh_cli", "engine", "--threads", "1"]


def run(command, **environment):
    return subprocess.run(command, input="", capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture(scope="module")
def failed_start():
    return run(ENGINE, KVMESH_MODEL=str(tiny_safetensors()), KVMESH_MEMORY_BUDGET="1 kB", OMP_DISPLAY_ENV="verbose")


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU's OpenMP")
def test_its_threads_hardly_spin_while_they_wait(failed_start):
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", failed_start.stderr)) == {"1000"}


def test_a_failure_to_start_is_one_error_line(failed_start):
    result = failed_start
    assert re.fullmatch(r"ERROR a memory budget of 0\.001MB is too small: .* needs at least 0\.15MB\n", result.stdout)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)


def test_without_torch_it_names_the_extra():
    script = "import sys; sys.modules['torch'] = None; from kvmesh_cli.main import main; main()"
    result = run([sys.executable, "-c", script, "engine"])
    assert re.fullmatch(r"ERROR torch is not installed.*extra `engine`\n", result.stdout)
    assert result.returncode == 1


@pytest.fixture(scope="module")
def smol():
    return resolve(DEMO_MODEL)


def test_smollm2_in_a_third_of_its_weights_matches_transformers(smol):
    text = "The capital of France is Paris, and the capital of Italy is"
    tokens = transformers.AutoTokenizer.from_pretrained(smol[0]).encode(text)
    whole = transformers.AutoModelForCausalLM.from_pretrained(smol[0], dtype=torch.float32).requires_grad_(False)
    wanted = whole(torch.tensor([tokens])).logits[0]
    rounding = (whole.to(torch.bfloat16)(torch.tensor([tokens])).logits[0] - wanted).abs().max()
    for dtype, within in ((torch.float32, 1e-3), (torch.bfloat16, 1.5 * rounding)):
        model = Decoder(*smol, StreamConfig(memory_budget=whole.num_parameters() * dtype.itemsize // 3), dtype)
        kv = model.new_kv()
        for stop in range(len(tokens) - 2, len(tokens) + 1):
            assert close(model.forward(kv, tokens[kv.length : stop], logits=True), wanted[stop - 1], within)
        assert model.runner.memory()["streamed_layers"] >= 20


@contextmanager
def engine(*options):
    with subprocess.Popen([*ENGINE, *options], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process
        print("QUIT", file=process.stdin, flush=True)
        assert (process.stdout.read(), process.wait()) == ("", 0)


def peak_rss(model, *options):
    """After prompts of many lengths and a reply, less their KV, and less code, whose RSS the page cache decides."""
    with engine("--model", str(model), *options) as process:
        for length in range(2, 18):
            print(f"REQUEST|a|{','.join(map(str, prompt(length)))}|0|0|0|", file=process.stdin)
        print("REQUEST|a|5|4|0|0|\nSTATS", file=process.stdin, flush=True)
        wanted = ["[engine]", "READY", *["DONE"] * 16, *["TOKEN"] * 4, "DONE", "STATS"]
        lines = [process.stdout.readline().split(maxsplit=1) for _ in wanted]
        assert [line[0] for line in lines] == wanted
        peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        code = sum(
            part.rss - part.anonymous for part in psutil.Process(process.pid).memory_maps() if ".so" in part.path
        )
    return int(peak[1]) * 1024 - code - json.loads(lines[-1][1])["kv_cache"]["bytes"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "budget"), [("bfloat16", 90_000_000), ("float32", 180_000_000)])
def test_smollm2_keeps_to_its_budget(smol, dtype, budget):
    runtime = peak_rss(tiny_safetensors(), "--dtype", dtype)
    extra = peak_rss(smol[0], "--dtype", dtype, "--memory-budget", str(budget)) - runtime
    assert budget / 2 < extra < budget + 5_000_000  # for activations
