"""`kvmesh plan` as a command, and its predictions against a real llama-server."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx
import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from kvmesh_cli.main import app
from kvmesh_cli.provision import programs
from tiny_models import tiny_model


def llama_server():
    return str(os.environ.get("KVMESH_LLAMA_SERVER") or programs.install("llama-server", "llama.cpp 9222 cpu*"))


def kvmesh(*words, **settings):
    return subprocess.run(
        [sys.executable, "-m", "kvmesh_cli", *map(str, words)], capture_output=True, text=True, **settings
    )


def plan(model, *words, cache):
    result = CliRunner().invoke(app, ["plan", str(model), "--json", *words], env={"XDG_CACHE_HOME": str(cache)})
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)


@contextmanager
def running(command):
    """Yields the engine's process, a client and its folder, in which it must listen on engine.sock."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        engine = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        transport = httpx.HTTPTransport(uds=f"{folder}/engine.sock")
        try:
            with httpx.Client(transport=transport, base_url="http://engine", timeout=300) as client:
                while True:
                    assert engine.poll() is None
                    with suppress(httpx.TransportError):
                        if client.get("/health").is_success:
                            break
                    time.sleep(0.02)
                yield engine, client, Path(folder)
        finally:
            engine.kill()
            engine.wait()


def compute(client, tokens):
    request = {"prompt": [300 + n % 200 for n in range(tokens)], "n_predict": 1, "id_slot": 0}
    client.post("/completion", json=request).raise_for_status()


@pytest.mark.parametrize("kv_type", ["f16", "q8_0", "q5_1", "q4_0"])
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2", "mamba", "deepseek2"])
def test_predictions_match_a_real_slot_file_and_a_running_engine(architecture, kv_type, tmp_path):
    model = tiny_model(architecture)
    options = ("--llama-server", llama_server(), "--threads", "1", "--", "-ctk", kv_type, "-ctv", kv_type)
    short = plan(model, "--slots", "2", "--ctx", "900", *options, cache=tmp_path)
    large = plan(model, "--slots", "2", "--ctx", "32768", *options, cache=tmp_path)
    with running(large["command"]) as (engine, client, folder):
        compute(client, 900)
        resident = engine.memory_info().rss
        client.post("/slots/0?action=save", json={"filename": "state"}).raise_for_status()
        saved = (folder / "state").stat().st_size
    print(f"state {short['state_bytes'] / saved - 1:+.2%} memory {large['total_bytes'] / resident - 1:+.1%}")
    assert short["state_bytes"] == pytest.approx(saved, rel=0.02)
    assert large["total_bytes"] == pytest.approx(resident, rel=0.1)


def test_the_standalone_command_starts_an_engine_that_saves_slots(tmp_path):
    options = ("--standalone", "--llama-server", llama_server(), "--slot-dir", str(tmp_path / "slots"), "--ctx", "512")
    command = plan(tiny_model(), *options, "--", "--host", "engine.sock", "--api-key", "k", cache=tmp_path)["command"]
    with running(command) as (_, client, _):
        client.headers["Authorization"] = "Bearer k"
        assert client.get("/props").json()["default_generation_settings"]["n_ctx"] == 512
        compute(client, 10)
        client.post("/slots/0?action=save", json={"filename": "state"}).raise_for_status()
    assert (tmp_path / "slots/state").exists()
    assert (tmp_path / "slots").stat().st_mode & 0o777 == 0o700


def test_the_text_names_the_memory_the_choices_and_the_command(tmp_path):
    words = ("plan", tiny_model(), "--ctx", 4096, "--slots", 2, "--cache-size", "1552MB", "--", "--top-k", "7")
    lines = [" ".join(line.split()) for line in kvmesh(*words).stdout.splitlines()]
    assert {"weights 6.0", "KV 12.0", "slots 2 as given", "store 1,000,000 tokens --cache-size"} <= set(lines)
    assert "--parallel 2 --ctx-size 8192" in lines[-1]
    assert "--top-k 7" in lines[-1]


def test_the_model_may_be_named_as_for_up(tmp_path):
    words = ["plan", "--model", str(tiny_model()), "--json", "--", "-ctk", "q8_0"]
    found = json.loads(CliRunner().invoke(app, words, env={"XDG_CACHE_HOME": str(tmp_path)}).stdout)
    assert (found["key_type"], found["command"][2]) == ("q8_0", str(tiny_model()))


@pytest.fixture
def shards(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "big.gguf", "llama", split_max_tensors=1)
    writer.add_block_count(3)
    writer.add_token_list([f"word{n}" for n in range(5000)])
    for layer in range(3):
        writer.add_tensor(f"blk.{layer}.attn_q.weight", np.zeros((64, 64), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(tmp_path.glob("big-*.gguf"))


def test_weights_are_summed_over_shards(shards, tmp_path):
    assert plan(shards[0], cache=tmp_path)["devices"]["host"]["weights"] == 3 * 64 * 64 * 4


@pytest.mark.parametrize("command", ["plan", "probe"])
def test_bad_input_gets_one_line_that_names_the_cause(command, shards, tmp_path):
    (tmp_path / "text.gguf").write_text("hello")
    (tmp_path / "cut.gguf").write_bytes(tiny_model().read_bytes()[:3000])
    shards[1].unlink()
    cases = {
        "not a GGUF": [tmp_path / "text.gguf"],
        "damaged or incomplete": [tmp_path / "cut.gguf"],
        shards[1].name: [shards[0]],
        "unknown KV type 'q9'": [tiny_model(), *(["--", "-ctk"] if command == "plan" else ["--kv-types"]), "q9"],
    }
    for cause, words in cases.items():
        result = kvmesh(command, *words)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert cause in result.stderr
