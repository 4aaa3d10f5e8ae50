"""The engine's model computes what transformers' does, wherever its weights are."""

import json
import re
import shutil
from collections import Counter
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_tools import BUDGET, close, decoder, expected, follows_transformers, prompt, torch, transformers
from kvmesh.errors import SetupError
from kvmesh_cli.provision.safetensors_model import resolve
from kvmesh_engine import StreamConfig, layer, linear, residency
from kvmesh_engine.decoder import BATCH_TOKENS, Decoder
from kvmesh_engine.sampling import Sampling, sample
from kvmesh_engine.statistics import RECENT_LAYERS, Statistics
from tiny_safetensors import KINDS, LAYERS, tiny_safetensors


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weights_device", ["disk", "cpu"])
def test_streamed_logits_match_transformers(kind, weights_device):
    model = decoder(kind, weights_device=weights_device, memory_budget=BUDGET)
    assert follows_transformers(model, kind)
    assert model.runner.memory()["streamed_layers"] > 0


def test_other_weights_do_not_match():
    assert not follows_transformers(decoder(seed=1))


@pytest.mark.parametrize(("mode", "resident"), [("auto", LAYERS), ("full", LAYERS), ("layer", 0)])
def test_the_mode_decides_what_stays_when_there_is_room_for_all(mode, resident):
    model = decoder(mode=mode)
    assert follows_transformers(model)
    assert model.runner.memory()["resident_layers"] == resident


@pytest.mark.parametrize("prefetch", [True, False])
@pytest.mark.parametrize("weights_device", ["disk", "cpu"])
def test_the_next_layer_loads_ahead_unless_that_is_turned_off(weights_device, prefetch):
    model = decoder(weights_device=weights_device, mode="layer", prefetch=prefetch)
    assert follows_transformers(model)
    assert (model.runner.memory()["prefetched"] >= LAYERS) == prefetch


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_long_prompt_loads_each_layer_once(kind):
    model, tokens = decoder(kind, mode="layer"), prompt(2 * BATCH_TOKENS + 1)
    kv = model.new_kv()
    model.forward(kv, tokens[:10], logits=False)
    assert close(model.forward(kv, tokens[10:], logits=True), expected(tokens, kind)[-1])
    assert model.runner.statistics.layers_routed == 2 * LAYERS


@pytest.mark.parametrize("cpu_has_it", [True, False])
@pytest.mark.parametrize(("dtype", "within"), [(torch.bfloat16, 0.06), (torch.float16, 0.008)])
def test_narrow_types_differ_only_by_rounding(dtype, within, cpu_has_it, monkeypatch):
    if not cpu_has_it:
        for module in (layer, linear):
            monkeypatch.setattr(module, "is_native", lambda _: False)
    model, tokens = decoder("qwen2", dtype, mode="layer"), prompt(40)
    kv, wanted = model.new_kv(), expected(tokens, "qwen2").log_softmax(-1)
    for stop in (39, 40):
        got = model.forward(kv, tokens[kv.length : stop], logits=True).log_softmax(-1)
        assert got.exp() @ (got - wanted[stop - 1]).abs() < within


def test_it_runs_on_a_torch_without_the_private_kernels(monkeypatch, request):
    monkeypatch.setattr(torch.ops, "mkldnn", object(), raising=False)
    linear.is_native.cache_clear()
    request.addfinalizer(linear.is_native.cache_clear)
    assert follows_transformers(decoder())
    assert not linear.is_native(torch.float32)


def variant(tmp_path, **changes):
    folder = shutil.copytree(tiny_safetensors(), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 4.0}},
        {"tie_word_embeddings": True},
        {
            "model_type": "mistral",
            "head_dim": 16,
            "sliding_window": 8,
            "layer_types": ["full_attention", "sliding_attention"] * 2,
        },
    ],
    ids=["yarn", "linear", "dynamic", "a head of its own that is called tied", "ministral"],
)
def test_a_less_common_configuration_matches_transformers(tmp_path, changes):
    folder = variant(tmp_path, **changes)
    model, tokens = Decoder(*resolve(str(folder)), StreamConfig()), prompt(50)
    wanted = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0, -1]
    assert close(model.forward(model.new_kv(), tokens, logits=True), wanted)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"quantization_config": {"quant_method": "exl2"}}, "quantized"),
        ({"model_type": "qwen3_moe"}, "model_type is 'qwen3_moe'"),
        ({"hidden_act": "gelu"}, "activation is gelu"),
        ({"is_causal": False}, "not causal"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "its RoPE is of the unknown type 'spiral'"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}, "partial_rotary_factor": 0.5}, "a part of each head"),
        ({"num_hidden_layers": 5}, "no floating-point tensor model.layers.4"),
        ({"intermediate_size": 64}, "has the shape"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"hidden_size": "wide"}, "config.json"),
    ],
)
def test_a_model_that_cannot_run_is_refused_with_the_cause(tmp_path, changes, cause):
    with pytest.raises(SetupError, match=cause):
        Decoder(*resolve(str(variant(tmp_path, **changes))), StreamConfig())


@pytest.mark.parametrize(("size", "cause"), [(0, "empty"), (40, "not a safetensors file"), (100_000, "truncated")])
def test_a_cut_file_is_refused(tmp_path, size, cause):
    folder, [file] = resolve(str(variant(tmp_path)))
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(SetupError, match=cause):
        Decoder(folder, [file], StreamConfig())


@pytest.mark.parametrize("settings", [{}, {"weights_device": "cpu"}, {"mode": "full"}, {"kind": "qwen2"}])
def test_a_budget_that_is_too_small_names_the_least_that_works(settings):
    with pytest.raises(SetupError, match="too small") as refusal:
        decoder(memory_budget="1kB", **settings)
    needed = re.search(r"at least ([\d.]+)MB", str(refusal.value))[1]
    assert follows_transformers(decoder(memory_budget=f"{needed}MB", **settings), settings.get("kind", "llama"))
    with pytest.raises(SetupError, match="too small"):
        decoder(memory_budget=float(needed) * 1e6 - 10_000, **settings)


def test_without_a_budget_it_keeps_to_the_free_memory():
    memory = Decoder(*resolve(str(tiny_safetensors())), StreamConfig(), host_memory=BUDGET).runner.memory()
    assert memory["planned_bytes"] < BUDGET < memory["weights_bytes"]


@given(
    st.lists(st.integers(1, 50), min_size=1, max_size=12), st.integers(0, 400), st.sampled_from([[1], [1.5], [2, 1]])
)
def test_a_plan_keeps_to_its_budget_and_fills_it(sizes, budget, rooms):
    try:
        plan = residency.plan(sizes, budget, "auto", rooms)
    except SetupError:
        assert budget < min(sum(sizes), rooms[-1] * max(sizes))
        return
    streamed = [size for index, size in enumerate(sizes) if index not in plan.resident]
    assert sum(sizes) - sum(streamed) + plan.room * max(streamed, default=0) <= plan.peak <= budget
    assert all(plan.peak + size > budget for size in streamed)
    assert bool(streamed) == (sum(sizes) > budget)


def drawn(odds, count=1500, **settings):
    logits, random = np.log(np.array(odds, np.float32)), Random(0)
    counts = Counter(sample(logits, Sampling(**settings), random) for _ in range(count))
    return [counts[token] / count for token in range(len(odds))]


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0.5}, [0.06, 0.68, 0.01, 0.25]),
        ({"temperature": 1, "top_k": 2}, [0, 0.625, 0, 0.375]),
        ({"temperature": 1, "top_k": 99}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 1, "top_p": 0.85}, [0.16, 0.53, 0, 0.31]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"temperature": 1, "min_p": 0.4}, [0, 0.625, 0, 0.375]),
    ],
)
def test_sampling_draws_what_its_settings_leave(settings, wanted):
    got = drawn([0.15, 0.5, 0.05, 0.3], **settings)
    assert got == pytest.approx(wanted, abs=0.035)
    assert [share > 0 for share in got] == [share > 0 for share in wanted]


def test_top_p_reaches_far_into_a_flat_distribution():
    shares = drawn(np.linspace(1.01, 1, 2000), 300, temperature=1, top_p=0.5)
    assert sum(shares[512:1000]) > 0.3
    assert not any(shares[1000:])


def test_statistics_keep_their_size():
    statistics = Statistics()
    assert statistics.report()["layer_times_avg_ms"] == statistics.report()["layer_times_p95_ms"] == 0
    for time in range(100):
        statistics.record(time)
    assert (statistics.report()["layer_times_avg_ms"], statistics.report()["layer_times_p95_ms"]) == (49.5, 95)
    for time in range(5000):
        statistics.record(time)
    assert (statistics.layers_routed, len(statistics.report()["layer_times"])) == (5100, RECENT_LAYERS)


def test_the_environment_configures_it_as_people_type():
    environment = {
        "KVMESH_ENABLED": "Off",
        "KVMESH_WEIGHTS_DEVICE": " CUDA ",
        "KVMESH_COMPUTE_DEVICE": "cuda: 1",
        "KVMESH_FALLBACK_DEVICE": "None",
        "KVMESH_MEMORY_BUDGET": "1.5 GiB",
        "KVMESH_VERIFY_DEVICES": "0",
        "KVMESH_MAX_SEQ_LEN": "4096",
        "KVMESH_MODE": "",
    }
    wanted = StreamConfig(False, "cuda:0", "cuda:1", None, 3 << 29, verify_devices=False, max_seq_len=4096)
    assert StreamConfig.from_env(environment) == wanted


@pytest.mark.parametrize("name", ["COMPUTE_DEVICE", "MEMORY_BUDGET", "PREFETCH", "MODE", "RETRIES"])
def test_a_bad_variable_is_quoted(name):
    with pytest.raises(SetupError, match="'disk'"):
        StreamConfig.from_env({f"KVMESH_{name}": "disk"})
