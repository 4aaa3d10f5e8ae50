"""The GGUF files that we write, converted or tiny, as llama-server computes them."""

import os
import subprocess
import time
from contextlib import contextmanager

import gguf
import httpx
import numpy as np
import pytest

from harness.checkpoints import (
    BYTE_LEVEL,
    CONFIG,
    HEAD_WIDTH,
    HEADS,
    LLAMA3_ROPE,
    PIECES,
    SENTENCEPIECE,
    WIDTH,
    random_weights,
    write_checkpoint,
)
from harness.processes import free_port
from harness.provisioning import empty_cache as empty_cache
from harness.provisioning import llama as llama
from harness.provisioning import output, python
from kvmesh.errors import SetupError
from kvmesh_cli.provision import models
from tiny_models import ARCHITECTURES, tiny_model

PROSE = (
    "The worker cuts the state of a conversation into chunks, and stores each of them once. "
    "When the same words arrive again it restores what it has, and computes only the rest. "
)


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
