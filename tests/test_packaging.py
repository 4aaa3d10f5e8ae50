"""kvmesh works where it is installed, with no checkout in reach."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from harness.line_engine import Script
from tiny_models import tiny_model

ROOT = Path(__file__).parent.parent


def clean_environment():
    """Without what would lead back to the checkout or to the developer's own settings."""
    leaks = ("KVMESH_", "GIT_", "PYTHONPATH", "VIRTUAL_ENV", "UV_PROJECT")
    return {name: value for name, value in os.environ.items() if not name.startswith(leaks)}


def run(*words, cwd, **variables):
    subprocess.run(words, cwd=cwd, env=clean_environment() | variables, check=True)


@pytest.fixture
def source(tmp_path):
    """What a commit of the working tree would hold."""
    listing = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (copy := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy)
    return tmp_path / "source"


def install(requirement, folder):
    run("uv", "venv", "--python", sys.executable, "venv", cwd=folder)
    run("uv", "pip", "install", "--python", folder / "venv", requirement, cwd=folder)
    return folder / "venv/bin/kvmesh"


def assert_serves(kvmesh, folder, engine=None):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        port, grpc_port = (listener.getsockname()[1] for listener in listeners)
    options = {"slots": 1, "ctx": 1024, "threads": 1, "port": port, "grpc-port": grpc_port}
    options |= engine or {"model": tiny_model()}
    words = [kvmesh, "up", "--data-dir=data", *(f"--{name}={value}" for name, value in options.items())]
    with (
        subprocess.Popen(words, cwd=folder, env=clean_environment()) as up,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            while True:
                assert up.poll() is None
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.1)
            body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}
            answer = client.post("/v1/chat/completions", json=body).raise_for_status().json()
            assert answer["usage"]["completion_tokens"] > 0
            up.terminate()
            assert up.wait() == 0
        finally:
            up.kill()


@pytest.mark.slow
def test_the_wheel_built_from_the_sdist_serves(source, tmp_path):
    # With neither --wheel nor --sdist, uv builds the sdist, and then the wheel from that.
    run("uv", "build", "--python", sys.executable, "--out-dir", tmp_path / "dist", cwd=source)
    shutil.rmtree(source)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    assert_serves(install(wheel, tmp_path), tmp_path)


@pytest.mark.slow
def test_an_installation_from_a_git_url_serves_a_subprocess_engine(source, tmp_path):
    """Unlike the other tests of those engines, with the newest libraries that pyproject.toml allows."""
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com"
    for step in (["init"], ["add", "."], ["commit", "--message=Snapshot"]):
        run(*git, *step, cwd=source, GIT_CONFIG_GLOBAL=os.devnull)
    kvmesh = install(f"git+{source.as_uri()}", tmp_path)
    shutil.rmtree(source)
    script = Script(tmp_path)
    assert_serves(kvmesh, tmp_path, {"engine-command": shlex.join(script.command), "tokenizer": script.tokenizer_file})


def test_what_the_dockerfile_copies_and_installs_serves(source, tmp_path):
    """Replays the COPY and uv steps of its first stage."""
    sent = re.findall(r"^!(.*)", (source / ".dockerignore").read_text(), re.MULTILINE)
    steps = re.findall(r"^(COPY|RUN(?= uv)) (?!--from)(.*)", (source / "deploy/Dockerfile").read_text(), re.MULTILINE)
    (build := tmp_path / "build").mkdir()
    for kind, line in steps:
        words = shlex.split(line)
        if kind == "RUN":
            run(*words, cwd=build, UV_PROJECT_ENVIRONMENT=str(tmp_path / "venv"), UV_PYTHON=sys.executable)
            continue
        for name in words[:-1]:
            assert name in sent
            (shutil.copytree if (source / name).is_dir() else shutil.copy)(source / name, build / words[-1])
    shutil.rmtree(source)
    shutil.rmtree(build)
    assert_serves(tmp_path / "venv/bin/kvmesh", tmp_path)
