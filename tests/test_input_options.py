"""Sizes, paths and keys files as people type and save them."""

import shlex

import pytest
import typer

from kvmesh.errors import SetupError
from kvmesh_cli import options as o
from kvmesh_cli.main import app
from kvmesh_cli.provision import safetensors_model, tokenizer
from kvmesh_router.access import Keys


def every_option(command):
    for each in getattr(command, "commands", {}).values():
        yield from every_option(each)
    yield from (parameter for parameter in command.params if parameter.param_type_name == "option")


def read_by_all(metavars, text):
    """What every command makes of the text, in each of its options of that kind."""
    command = typer.main.get_command(app)
    options = [each for each in every_option(command) if each.metavar in metavars]
    assert len(options) > 5
    return {each.process_value(typer.Context(command), text) for each in options}


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "my home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    return home


def test_every_size_may_be_spelt_in_any_usual_way():
    for texts, size in ((("20GB", "20g", " 20 G ", "20000mb"), 20 * 10**9), (("20 GiB", "20Gi", "20.0gib"), 20 << 30)):
        assert set().union(*(read_by_all(["SIZE"], text) for text in texts)) == {size}


@pytest.mark.parametrize("text", ["", "-1GB", "1,5GB", "20 GBs", "inf", "9" * 400])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(typer.BadParameter, match="is not a size"):
        o.parse_size(text)


def test_every_path_may_have_spaces_and_a_tilde(home):
    assert read_by_all(["FILE", "DIR"], "~/my files/a b") == {home / "my files" / "a b"}
    assert o.parse_path("~nobody-here/a").parts[-2:] == ("~nobody-here", "a")


def test_so_may_a_subprocess_engine_its_model_and_its_tokenizer(home, monkeypatch):
    (folder := home / "my model").mkdir()
    for name in ("my engine", "config.json", "tokenizer.json", "model.safetensors"):
        (folder / name).touch()
    assert shlex.split(o.parse_command("~/my model/my engine")) == [str(folder / "my engine")]
    assert tokenizer.resolve("~/my model") == folder / "tokenizer.json"
    with pytest.raises(SetupError, match=r"its config\.json cannot be read"):
        safetensors_model.resolve("~/my model")
    monkeypatch.setenv("KVMESH_ENGINE_FLAGS", "--mmproj '~/my model/eyes.gguf'")
    assert o.engine_flags(None) == ["--mmproj", str(folder / "eyes.gguf")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_keys_file_may_be_saved_on_windows(tmp_path, encoding):
    text = "# KEY [TENANT]\none  caf\u00e9\n\ntwo\tcaf\u00e9 # ours\nthree"
    (tmp_path / "clean").write_text(text, "utf-8")
    (tmp_path / "saved").write_text(text, encoding, newline="\r\n")
    clean, saved = (Keys.load((), tmp_path / name, None) for name in ("clean", "saved"))
    assert saved == clean
    assert (len(saved.tenants), list(saved.names.values())) == (3, ["caf\u00e9"])
