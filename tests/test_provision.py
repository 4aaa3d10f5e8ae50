import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import httpx
import numpy as np
import pytest

from kvmesh.errors import SetupError
from kvmesh_cli.provision import gguf_names, models, programs
from tiny_models import ARCHITECTURES, byte_symbols, tiny_model

PROSE = (
    "The worker cuts the state of a conversation into chunks, and stores each of them once. "
    "When the same words arrive again it restores what it has, and computes only the rest. "
)


@pytest.fixture(scope="module")
def llama():
    return programs.install("llama-server", "llama.cpp 9222 cpu*")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def engine(program, model):
    port = free_port()
    command = [program, "-m", model, "--port", str(port), "-c", "2048", "-np", "1", "-t", "1"]
    with subprocess.Popen(command) as process, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
        try:
            while not healthy(client):
                assert process.poll() is None, "the engine refused the model"
                time.sleep(0.02)
            yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
        finally:
            process.kill()


def healthy(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def next_token(post, prompt, *, cached=False):
    # The engine gives no probabilities with a token that is part of a character. They are taken before the bias.
    letter = [[ord("a"), 100]]
    reply = post("/completion", prompt=prompt, n_predict=1, n_probs=300, logit_bias=letter, cache_prompt=cached)
    return {entry["id"]: entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]}


def distance(one, other):
    return max(abs(one[token] - other[token]) for token in list(one)[:5])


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


# Programs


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


# Choosing files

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


# Hugging Face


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


# Conversion

WIDTH, HEADS, KV_HEADS, HEAD_WIDTH, INNER, VOCABULARY = 64, 4, 2, 32, 80, 288
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_WIDTH,
    "rope_theta": 1000,
}
BYTE_LEVEL = {
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    "added_tokens": [{"id": 257, "content": "</s>", "special": True}],
    "model": {"vocab": {text: n for n, text in enumerate([*byte_symbols(), "ab"])}, "merges": [["a", "b"]]},
}
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "ab", "bc", "▁a"]
SENTENCEPIECE = {
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False},
    "added_tokens": [{"id": n, "content": PIECES[n], "special": True} for n in range(3)],
    "model": {
        "byte_fallback": True,
        "unk_token": "<unk>",
        "vocab": {text: n for n, text in enumerate(PIECES)},
        "merges": ["b c", "a b", "▁ a"],
    },
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}


def random_weights(config):
    """Values that bfloat16 and float16 both hold, so that the reference sees what the file stores."""
    random = np.random.default_rng(0)
    shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (VOCABULARY, WIDTH)
    for layer in range(2):
        for module, shape in {
            "input_layernorm": (WIDTH,),
            "post_attention_layernorm": (WIDTH,),
            "self_attn.q_proj": (HEADS * HEAD_WIDTH, WIDTH),
            "self_attn.k_proj": (KV_HEADS * HEAD_WIDTH, WIDTH),
            "self_attn.v_proj": (KV_HEADS * HEAD_WIDTH, WIDTH),
            "self_attn.o_proj": (WIDTH, HEADS * HEAD_WIDTH),
            "mlp.gate_proj": (INNER, WIDTH),
            "mlp.up_proj": (INNER, WIDTH),
            "mlp.down_proj": (WIDTH, INNER),
        }.items():
            shapes[f"model.layers.{layer}.{module}.weight"] = shape
            if config.get("attention_bias") and module.startswith("self_attn"):
                shapes[f"model.layers.{layer}.{module}.bias"] = shape[:1]
    return {
        name: (random.integers(-64, 64, shape) / 256 + ("norm" in name) * 0.75).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_safetensors(path, weights, dtype):
    header, data = {}, b""
    for name, values in weights.items():
        forms = {"F32": values, "F16": values.astype(np.float16), "BF16": values.view(np.uint16)[..., 1::2]}
        raw = forms.get(dtype, values.astype(np.int8)).tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_checkpoint(folder, *, tokenizer=BYTE_LEVEL, dtype="BF16", weights=None, **config):
    folder.mkdir(exist_ok=True)
    weights = weights or random_weights(config)
    shards = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(weights)}
    for shard in set(shards.values()):
        write_safetensors(folder / shard, {name: weights[name] for name in weights if shards[name] == shard}, dtype)
    for name, content in {
        "config.json": CONFIG | config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"eos_token": "</s>"},
        "model.safetensors.index.json": {"weight_map": shards},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def reference(config, tokens):
    """The next token's log-probabilities, from the weights in the layout that they were stored in."""
    weights = random_weights(config)
    frequencies = CONFIG["rope_theta"] ** (-np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    if rope := config.get("rope_scaling"):
        kept = np.clip((64 * frequencies / (2 * np.pi) - 1) / 3, 0, 1) if rope == LLAMA3_ROPE else 0
        frequencies = frequencies * (kept + (1 - kept) / rope["factor"])
    angles = np.outer(np.arange(len(tokens)), frequencies)

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

    def heads(name, x):
        x = linear(name, x).reshape(len(tokens), -1, HEAD_WIDTH).swapaxes(0, 1)
        return x.repeat(HEADS // len(x), axis=0)

    def rotate(x):
        turned = (x[..., : HEAD_WIDTH // 2] + 1j * x[..., HEAD_WIDTH // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in ("model.layers.0", "model.layers.1"):
        q, k, v = (heads(f"{layer}.self_attn.{p}_proj", norm(f"{layer}.input_layernorm", x)) for p in "qkv")
        scores = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / np.sqrt(HEAD_WIDTH)))
        mixed = (scores / scores.sum(-1, keepdims=True)) @ v
        x = x + linear(f"{layer}.self_attn.o_proj", mixed.swapaxes(0, 1).reshape(len(tokens), -1))
        normed = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = linear(f"{layer}.mlp.gate_proj", normed), linear(f"{layer}.mlp.up_proj", normed)
        x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    logits = linear("lm_head" if "lm_head.weight" in weights else "model.embed_tokens", norm("model.norm", x[-1]))
    return logits - np.log(np.exp(logits).sum())


@pytest.mark.parametrize(
    ("dtype", "quant", "config"),
    [
        ("BF16", "F16", {"rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True}),
        ("F16", "f16", {"rope_scaling": {"type": "linear", "factor": 4}}),
        ("F32", "F16", {"attention_bias": True}),
        ("BF16", "Q8_0", {}),
    ],
)
def test_a_converted_model_computes_what_its_safetensors_say(dtype, quant, config, llama, tmp_path, empty_cache):
    folder = write_checkpoint(tmp_path / "model", dtype=dtype, **config)
    tokens = list(PROSE.encode())
    with engine(llama, models.resolve(f"{folder}:{quant}").path) as post:
        computed = next_token(post, tokens)
    assert distance(computed, reference(config, tokens)) < (0.06 if quant == "Q8_0" else 0.01)
    if "rope_scaling" in config:
        assert distance(computed, reference(config | {"rope_scaling": None}, tokens)) > 0.06


def test_a_sentencepiece_vocabulary_merges_in_its_own_order_and_falls_back_on_bytes(llama, tmp_path, empty_cache):
    folder = write_checkpoint(tmp_path / "model", tokenizer=SENTENCEPIECE)
    with engine(llama, models.resolve(str(folder)).path) as post:
        tokens = post("/tokenize", content="abc abé</s>", add_special=True)["tokens"]
    assert [PIECES[token] for token in tokens] == ["▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>", "</s>"]


def test_every_stop_token_and_the_chat_template_are_carried_over(tmp_path, empty_cache):
    folder = write_checkpoint(tmp_path / "model", eos_token_id=[256, 257])
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    fields = gguf.GGUFReader(models.resolve(str(folder)).path).fields
    assert fields["tokenizer.chat_template"].contents() == "{{ messages }}"
    assert [fields[f"tokenizer.ggml.{stop}_token_id"].contents() for stop in ("eos", "eot")] == [257, 256]


def test_a_conversion_is_kept_until_its_source_changes(tmp_path, empty_cache):
    folder = write_checkpoint(tmp_path / "model")
    first = models.resolve(str(folder))
    code = f"print(models.resolve({str(folder)!r}).path, 'gguf' in sys.modules)"
    assert output(python(code)) == f"{first.path} False"
    before = first.path.read_bytes()
    write_checkpoint(folder, rope_theta=2000)
    second = models.resolve(str(folder))
    assert second.name == "model"
    assert second.path.read_bytes() != before
    assert list(second.path.parent.iterdir()) == [second.path]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}, "architecture is Qwen2ForCausalLM"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 64}, "sliding-window"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "RoPE scaling is yarn"),
        ({"hidden_act": "gelu"}, "activation is gelu"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"dtype": "I8"}, "already quantized"),
        ({"hidden_size": "wide"}, "config.json cannot be read"),
        ({"intermediate_size": 96}, "where config.json implies"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"vocab_size": 100}, "has 258 tokens"),
        ({"weights": random_weights({}) | {"model.norm.weight": np.full(WIDTH, np.nan, np.float32)}}, "cannot hold"),
        ({"tokenizer": BYTE_LEVEL | {"pre_tokenizer": {"type": "Whitespace"}}}, r"pre-tokenizer \(Whitespace\)"),
        ({"tokenizer": BYTE_LEVEL | {"normalizer": {"type": "NFC"}}}, "NFC"),
        ({"tokenizer": {"model": {"type": "Unigram", "vocab": []}}}, "Unigram"),
        ({"tokenizer": SENTENCEPIECE | {"model": SENTENCEPIECE["model"] | {"merges": []}}}, "merges are not"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_what_would_not_convert_exactly_is_refused_and_leaves_no_file(change, cause, tmp_path, empty_cache):
    with pytest.raises(SetupError, match=f"cannot convert model: .*{cause}"):
        models.resolve(str(write_checkpoint(tmp_path / "model", **change)))
    assert [file for file in empty_cache.rglob("*") if file.is_file() and file.suffix != ".lock"] == []


def test_a_truncated_shard_or_an_unknown_quant_is_refused(tmp_path, empty_cache):
    folder = write_checkpoint(tmp_path / "model")
    with pytest.raises(SetupError, match="Q8_0 or F16, not to Q4_K_M"):
        models.resolve(f"{folder}:Q4_K_M")
    os.truncate(folder / "model-00002-of-00002.safetensors", 5000)
    with pytest.raises(SetupError, match="cut short"):
        models.resolve(str(folder))


def test_the_demonstration_model_answers(llama):
    model = models.resolve(models.DEMO_MODEL)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with engine(llama, model.path) as post:
        reply = post("/v1/chat/completions", messages=question, temperature=0, max_tokens=12)
    assert model.name == "SmolLM2-135M-Instruct"
    assert "Paris" in reply["choices"][0]["message"]["content"]


# Tiny models


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_tiny_model_talks_without_end_and_notices_its_context(architecture, llama):
    with engine(llama, tiny_model(architecture)) as post:
        tokens = post("/tokenize", content=PROSE * 20)["tokens"]
        assert 2 <= len(PROSE * 20) / len(tokens) <= 3
        prompt = tokens[:1000]
        cold = next_token(post, prompt)
        assert distance(cold, next_token(post, prompt[:256] + list(range(300, 556)) + prompt[512:])) > 0.05
        next_token(post, prompt[:333])
        assert distance(cold, next_token(post, prompt, cached=True)) < 0.005

        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": "sky"}'}}
        chat = {
            "tools": [{"type": "function", "function": {"name": "listen", "parameters": {"type": "object"}}}],
            "messages": [
                {"role": "user", "content": "Will it rain?"},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": "clouds"},
            ],
        }
        rendered = post("/apply-template", **chat)["prompt"]
        assert all(word in rendered for word in ("listen", "look", "sky", "clouds"))
        (choice,) = post("/v1/chat/completions", **chat, temperature=0, max_tokens=64)["choices"]
    text = choice["message"]["content"]
    assert choice["finish_reason"] == "length"
    assert text.isascii()
    assert text.isprintable()
    assert len(set(text)) > 15
