"""Engines that fail, and options that are wrong."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from harness.line_engine import Script
from harness.processes import KVMESH, alive, eventually, free_port
from kvmesh.errors import SetupError
from kvmesh.tasks import Notifier
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_cli import subprocess_setup
from kvmesh_cli.engine_choice import Choice
from kvmesh_cli.engine_setup import EngineOptions, prepare
from kvmesh_cli.option_groups import EngineKind, Engines
from kvmesh_worker.archive import Archive
from kvmesh_worker.engine import EngineDown, Request, StateRefused
from kvmesh_worker.llama import probe
from kvmesh_worker.llama.api import Api
from kvmesh_worker.pipe import commands, link
from kvmesh_worker.pipe.start import Program
from kvmesh_worker.process import open_engines
from kvmesh_worker.store.store import ChunkStore


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"))


@pytest.fixture
def program(script):
    return Program(script.command, script.tokenizer_file, "scripted", None, None, 1)


@asynccontextmanager
async def running(source, folder):
    async with AsyncExitStack() as stack:
        staging, start = await open_engines(stack, source, folder, 0)
        yield await stack.enter_async_context(start(Archive(ChunkStore(folder, Notifier(), quota=None), staging), None))


async def ask(engine, text):
    replies = []

    async def take(data):
        replies.append(json.loads(data))

    body = json.dumps({"messages": [{"role": "user", "content": text}], "max_tokens": 5}).encode()
    await engine.generate(0, Request.decode(pb.ENDPOINT_CHAT, body), take, reuse=True, earlier=None)
    return replies[0]["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("crash", "exited with status 1\n(.*\n)*the reactor is on fire"),
        ("print Segmentation is fun", "'Segmentation is fun', which is not in the protocol"),
        ("print TOKEN 99999999 1.0", "answered REQUEST with Token"),
        ("babble TOKEN 7 1.0", "a TOKEN line that nothing had asked for"),
        ("print DONE 3 1.0", "answered REQUEST with Done"),
        ("sleep", "has not answered or computed for"),
        ("spin 600", "has not answered for"),
    ],
)
async def test_a_run_ends_with_the_reason_when_the_engine_breaks(program, tmp_path, monkeypatch, text, reason):
    monkeypatch.setattr(link, "_LEAST_SECONDS", 1)
    monkeypatch.setattr(link, "_SLACK", 1.5)
    async with running(program, tmp_path) as engine:
        process = psutil.Process(engine.facts.pid)
        with pytest.raises(EngineDown):
            await ask(engine, text)
        assert re.search(reason, await engine.failed())
        with pytest.raises(EngineDown):
            await engine.erase(0)
    assert not alive(process)


async def test_an_engine_that_computes_in_silence_is_left_alone(program, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_LEAST_SECONDS", 1.2)
    monkeypatch.setattr(commands, "FIRST_TOKEN_SECONDS", 1e-6)
    async with running(program, tmp_path) as engine:
        assert await ask(engine, "spin 2.5") == "2.5"
        await engine.erase(0)
        assert engine.length(0) == 0


SAVING = {"commands": ["prefill", "trim", "save", "restore"], "identity": "a", "planes": [["f16", 2]] * 2}


@pytest.mark.parametrize(
    ("shell", "reason"),
    [
        ("echo no weights >&2; exit 3", "exited with status 3\nno weights"),
        ("echo '[engine] looking'; echo ERROR model.bin_not_found", r"model.bin_not_found\n\[engine\] looking"),
        ("exec >&-; sleep 60", "closed its output"),
        ("echo Welcome; sleep 60", "'Welcome', which is not in the protocol"),
        ("head -c 3000000 /dev/zero; sleep 60", "an endless line"),
        ("sleep 60", "has not answered or computed for 2 s"),
        ("""echo '[engine] features {"conversations": 2}'; echo READY; read _""", "--slots 3 is more than"),
        ("""echo '[engine] features {"context": "big"}'; echo READY; read _""", r"\$.context"),
        (
            f"""echo '[engine] features {json.dumps(SAVING)}'; echo READY; while read -r line; do case $line in
            REQ*) echo DONE 0 200 64 200;; SAVE*) echo ERROR disk full;; RESET*) echo RESET_OK;; esac; done""",
            "SAVE failed: disk full",
        ),
    ],
)
async def test_a_failed_start_says_why(program, tmp_path, shell, reason):
    with pytest.raises(SetupError, match=reason):
        async with running(replace(program, command=["sh", "-c", shell], slots=3, timeout=2), tmp_path):
            pass


def test_an_engine_does_not_outlive_a_killed_worker(script, tmp_path):
    engine = f"sh -c 'echo $$ > {tmp_path}/pid; echo READY; exec sleep 600'"
    options = ["--engine-command", engine, "--tokenizer", script.tokenizer_file, "--data-dir", tmp_path / "data"]
    options += ["--indexer", f"127.0.0.1:{free_port()}"]
    with subprocess.Popen([*KVMESH, "worker", *options], stderr=subprocess.DEVNULL) as worker:
        try:
            process = psutil.Process(int(eventually(lambda: "".join(f.read_text() for f in tmp_path.glob("pid")))))
        finally:
            worker.kill()
    eventually(lambda: not alive(process))


async def test_llama_server_gets_its_store_once_a_full_disk_has_room(engine, model, tmp_path, monkeypatch):
    async def refuse(*_):
        raise StateRefused("the engine wrote an incomplete file")

    launch, _ = prepare(EngineOptions(str(model), None, str(engine), 1, 512, 1, []), 1)
    monkeypatch.setattr(Api, "save", refuse)
    monkeypatch.setattr(probe, "_ROOM_BYTES", 1 << 62)
    async with running(launch, tmp_path) as server:
        assert not server.facts.layout
        monkeypatch.setattr(probe, "_ROOM_BYTES", 0)
        assert "room" in await asyncio.wait_for(server.failed(), 60)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_budget": 5}, "--memory-budget needs --engine subprocess"),
        ({"engine": EngineKind.LLAMA_SERVER, "engine_command": "sh"}, "--engine-command needs --engine subprocess"),
        ({"engine_command": "sh", "attach": ["localhost:1"]}, "--attach is for llama-server"),
        ({"engine_command": "sh", "compute_device": "cpu"}, "--compute-device is for `kvmesh engine`"),
        ({"engine_command": "sh"}, "needs --tokenizer"),
        ({"engine_command": "sh", "tokenizer": "./absent"}, "absent does not exist"),
        ({"engine_command": "sh", "tokenizer": "."}, "has no tokenizer.json"),
        ({"engine_command": "sh 'open"}, "cannot be read"),
        ({"engine_command": "A=1 sh"}, "A=1 is not a program"),
        ({"engine_command": " "}, "is empty"),
    ],
)
def test_options_that_do_not_apply_are_named(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HF_REPO_ID", raising=False)
    with pytest.raises(SetupError, match=message):
        Choice.of(Engines(**options), None, {}).sources()


def test_a_local_tokenizer_is_preferred_to_the_pools_repository(script, monkeypatch):
    monkeypatch.chdir(script.tokenizer_file.parent)
    monkeypatch.setenv("HF_REPO_ID", "not a repository")
    found = subprocess_setup.prepare(Engines(engine_command=sys.executable, engine_flags=["-x"]), 1)
    assert (found.tokenizer, found.command) == (script.tokenizer_file, [sys.executable, "-x"])


async def test_the_engine_in_the_docs_runs(program, tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "engines.md").read_text()
    source = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    async with running(replace(program, command=[sys.executable, "-c", source]), tmp_path) as engine:
        assert await ask(engine, "one") != await ask(engine, "two")
