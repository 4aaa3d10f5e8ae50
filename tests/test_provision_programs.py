"""Finding and installing llama-server and redis-server."""

import subprocess
from pathlib import Path

import pytest

from harness.processes import free_port
from harness.provisioning import empty_cache as empty_cache
from harness.provisioning import llama as llama
from harness.provisioning import output, python
from kvmesh.errors import SetupError
from kvmesh_cli.provision import programs


def executable(path):
    path.write_text("#!/bin/sh\n")
    path.chmod(0o755)
    return path


def test_a_given_program_may_be_a_path_a_home_path_or_a_name(tmp_path, monkeypatch):
    program = executable(tmp_path / "my-engine")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert {programs.llama_server(given) for given in (str(program), "~/my-engine", "./my-engine")} == {program}
    monkeypatch.setenv("PATH", str(tmp_path))
    assert programs.llama_server("my-engine") == program


@pytest.mark.parametrize(
    ("given", "cause"),
    [("./absent", "does not exist"), ("./plain", "not an executable"), ("./", "not an executable"), ("absent", "PATH")],
)
def test_a_given_program_that_cannot_run_is_refused(given, cause, tmp_path, monkeypatch):
    (tmp_path / "plain").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match=cause):
        programs.redis_server(given)


def test_valkey_on_the_path_counts_as_redis_under_the_name_of_its_link(tmp_path, monkeypatch):
    (tmp_path / "valkey-server").symlink_to(executable(tmp_path / "valkey-check-rdb"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert programs.redis_server(None) == tmp_path / "valkey-server"


@pytest.mark.parametrize(
    ("system", "machine", "driver", "expected"),
    [
        ("Linux", "x86_64", False, {"CPU": "llama.cpp >=9222 cpu*"}),
        ("Linux", "aarch64", True, {"CUDA": "llama.cpp >=9222 cuda*", "CPU": "llama.cpp >=9222 cpu*"}),
        ("Darwin", "arm64", False, {"Metal": "llama.cpp >=9222"}),
        ("Darwin", "x86_64", False, {"CPU": "llama.cpp >=9222 cpu*"}),
    ],
)
def test_the_build_of_llama_cpp_follows_the_hardware(system, machine, driver, expected):
    builds = programs.llama_builds(system, machine, nvidia_driver=driver)
    assert [(build.name, *build.specs) for build in builds] == list(expected.items())


def test_an_installed_program_is_found_without_rattler(llama):
    code = "print(programs.install('llama-server', 'llama.cpp 9222 cpu*'), 'rattler' in sys.modules)"
    assert output(python(code)) == f"{llama} False"


def test_racing_and_interrupted_installations_leave_a_working_program(empty_cache):
    racers = [python("print(programs.install('zstd'))") for _ in range(2)]
    (program,) = {Path(output(racer)) for racer in racers}
    (program.parents[1] / "kvmesh-build").unlink()
    program.unlink()
    executable(program)
    assert programs.install("zstd") == program
    assert b"Zstandard" in subprocess.check_output([program, "--version"])


def test_a_build_that_does_not_solve_gives_way_to_the_next_and_says_so(empty_cache, capsys):
    builds = [programs.Build("CUDA", ("zstd * cuda*",)), programs.Build("CPU", ("zstd",))]
    assert programs._provide("zstd", builds).exists()
    assert "no CUDA build" in capsys.readouterr().err
    with pytest.raises(SetupError, match="conda-forge has no zstd"):
        programs.install("zstd", "zstd * cuda*")


def test_an_unwritable_cache_is_one_clear_error(empty_cache):
    empty_cache.touch()
    with pytest.raises(SetupError, match="cannot write to the cache folder"):
        programs.install("zstd")


def test_an_unreachable_channel_is_one_clear_error(empty_cache, monkeypatch):
    monkeypatch.setattr(programs, "CHANNEL", f"http://127.0.0.1:{free_port()}/channel")
    with pytest.raises(SetupError, match=r"cannot install zstd .* Check the network"):
        programs.install("zstd")
