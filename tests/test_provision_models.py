"""What --model names: a file, a folder, or a repository on Hugging Face."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness.checkpoints import (
    write_checkpoint,
)
from harness.processes import free_port
from harness.provisioning import empty_cache as empty_cache
from harness.provisioning import output, python, refusal
from kvmesh.errors import SetupError
from kvmesh_cli.provision import gguf_names, models

REPOSITORY_FILES = [
    "README.md",
    "mmproj-model-Q4_K_M.gguf",
    "model-mmproj-F32.gguf",
    "model.imatrix.gguf",
    "model-IQ4_XS.gguf",
    "model-Q4_K_M.gguf",
    "model.q4_k.gguf",
    "model-UD-Q5_K_XL.gguf",
    "model-bf16.gguf",
    "model-f16.gguf",
    "model-f16-00001-of-00002.gguf",
    "model-f16-00002-of-00002.gguf",
    "Q8_0/model-Q8_0-00002-of-00002.gguf",
    "Q8_0/model-Q8_0-00001-of-00002.gguf",
]


def choose(files, quant=None):
    return list(gguf_names.choose(gguf_names.variants(files), quant, "owner/model").files)


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        (None, ["model-Q4_K_M.gguf"]),
        ("Q4_K", ["model.q4_k.gguf"]),
        ("iq4_xs", ["model-IQ4_XS.gguf"]),
        ("Q5_K_XL", ["model-UD-Q5_K_XL.gguf"]),
        ("UD-Q5_K_XL", ["model-UD-Q5_K_XL.gguf"]),
        ("F16", ["model-f16.gguf"]),
        ("model-bf16.gguf", ["model-bf16.gguf"]),
        ("q8_0", ["Q8_0/model-Q8_0-00001-of-00002.gguf", "Q8_0/model-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_quant_selects_exactly_its_own_files(quant, files):
    assert choose(REPOSITORY_FILES, quant) == files


def test_without_the_usual_quant_a_near_one_or_the_only_model_is_taken():
    assert choose(["m-F16.gguf", "m-Q2_K.gguf", "m-Q8_0.gguf"]) == ["m-Q8_0.gguf"]
    assert choose(["model.gguf", "mmproj-F16.gguf"]) == ["model.gguf"]


def test_an_unknown_or_ambiguous_quant_lists_the_choices():
    with pytest.raises(SetupError, match=r"no F32 model.* BF16, F16, IQ4_XS, Q4_K, Q4_K_M, Q8_0, UD-Q5_K_XL$"):
        choose(REPOSITORY_FILES, "F32")
    with pytest.raises(SetupError, match="large-Q4_0, small-Q4_0"):
        choose(["small-Q4_0.gguf", "large-Q4_0.gguf"], "Q4_0")


@pytest.mark.parametrize("spec", ["model.gguf", "models/x.gguf", "./foo", "../foo/bar", "~/x", "foo", "a/b/c:F16"])
def test_a_missing_file_is_not_tried_as_a_repository(spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(SetupError, match=r"the model file .* does not exist"):
        models.resolve(spec)


def test_a_sharded_model_keeps_the_name_of_its_first_link_and_needs_every_shard(tmp_path, monkeypatch):
    (tmp_path / "blob").write_bytes(b"GGUF")
    first, second = (tmp_path / f"big-0000{n}-of-00002.gguf" for n in (1, 2))
    first.symlink_to("blob")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match=f"{second.name} does not exist"):
        models.resolve(first.name)
    second.symlink_to("blob")
    assert models.resolve(second.name) == models.Model(first, "big")
    assert models.resolve(".") == models.Model(first, tmp_path.name)


def test_a_file_or_folder_that_is_not_one_model_is_refused(tmp_path):
    with pytest.raises(SetupError, match="holds neither"):
        models.resolve(str(tmp_path))
    (tmp_path / "a-Q4_0.gguf").write_text("<html>")
    with pytest.raises(SetupError, match="not a GGUF file"):
        models.resolve(str(tmp_path))
    (tmp_path / "a-Q8_0.gguf").write_text("GGUF")
    with pytest.raises(SetupError, match="several models"):
        models.resolve(str(tmp_path))
    assert models.resolve(f"{tmp_path}:q8_0").path.name == "a-Q8_0.gguf"


class Hub(BaseHTTPRequestHandler):
    """The part of the hub's HTTP interface that lists and downloads the one repository, owner/model."""

    COMMIT = "c0ffee00" * 5

    def do_GET(self):
        self.server.requests.append(self.path)
        name = self.path.removeprefix(f"/owner/model/resolve/{self.COMMIT}/")
        if self.path.partition("?")[0] == "/api/models/owner/model":
            siblings = [{"rfilename": file} for file in self.server.files]
            self.answer(200, json.dumps({"id": "owner/model", "sha": self.COMMIT, "siblings": siblings}).encode())
        elif name in self.server.files:
            self.answer(200, self.server.files[name])
        else:
            self.answer(404, b"{}")

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", self.COMMIT)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture
def hub(tmp_path, empty_cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.requests = {}, []
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "huggingface" / "hub"))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def downloaded(hub):
    return {path.partition(f"{Hub.COMMIT}/")[2] for path in hub.requests} - {""}


def test_a_repository_gives_every_shard_once_and_then_needs_no_network(hub):
    hub.files = {name: b"GGUF" + name.encode() for name in REPOSITORY_FILES}
    code = "m = models.resolve('owner/model:q8_0'); print(m.name, 'huggingface_hub' in sys.modules, m.path)"
    name, _, path = output(python(code)).split(maxsplit=2)
    assert (name, Path(path).name) == ("model", "model-Q8_0-00001-of-00002.gguf")
    assert downloaded(hub) == set(choose(REPOSITORY_FILES, "Q8_0"))

    hub.requests.clear()
    assert output(python(code)) == f"model False {path}"
    assert output(python("print(models.resolve('owner/model').path)", HF_HUB_OFFLINE=1)) == path
    assert hub.requests == []


def test_a_safetensors_repository_is_downloaded_only_as_far_as_it_is_of_use(hub, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    needed = {file.name: file.read_bytes() for file in folder.iterdir()}
    hub.files = needed | {"consolidated.safetensors": b"", "onnx/model.onnx": b"", "pytorch_model.bin": b""}
    assert output(python("print(models.resolve('owner/model').path)")).endswith(".gguf")
    assert downloaded(hub) == set(needed)


def test_a_repository_that_cannot_be_converted_is_refused_before_its_weights_are_downloaded(hub):
    hub.files = {"config.json": b'{"model_type": "gpt2"}', "model.safetensors": b""}
    assert "architecture is gpt2" in refusal(python("models.resolve('owner/model')"))
    assert downloaded(hub) == {"config.json"}


def test_an_unknown_repository_or_unreachable_hub_is_one_clear_error(hub):
    unknown = python("models.resolve('owner/absent')")
    unreachable = python("models.resolve('owner/model')", HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    assert "nor a repository on Hugging Face" in refusal(unknown)
    assert "cannot download owner/model" in refusal(unreachable)
