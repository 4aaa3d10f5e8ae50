"""What the tests of programs, models and conversion share."""

import os
import subprocess
import sys

import pytest

from kvmesh_cli.provision import programs


@pytest.fixture(scope="module")
def llama():
    return programs.install("llama-server", "llama.cpp 9222 cpu*")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def python(code, **environment):
    """Runs code in a process of its own, which prints a SetupError as the command does."""
    script = (
        "import sys\nfrom kvmesh.errors import SetupError\nfrom kvmesh_cli.provision import models, programs\n"
        f"try: {code}\nexcept SetupError as error: sys.exit(f'refused: {{error}}')"
    )
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out.strip()


def refusal(process):
    _, err = process.communicate()
    assert "Traceback" not in err
    return err.partition("refused: ")[2]
