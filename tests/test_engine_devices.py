"""The CUDA path, on pretend GPUs: cuda:0 holds the weights and cuda:1 computes."""

import pytest
from structlog.testing import capture_logs

from engine_tools import BUDGET, close, decoder, expected, follows_transformers, loaded, prompt, reference, torch
from kvmesh.errors import SetupError
from kvmesh_engine import Streamer
from pretend_gpus import PretendGpus
from tiny_safetensors import LAYERS

TWO_CARDS = {"weights_device": "cuda:0", "compute_device": "cuda:1", "memory_budget": BUDGET}


@pytest.fixture
def gpus(monkeypatch):
    with PretendGpus(monkeypatch) as gpus:
        yield gpus


def failing(operation, *, after, times=1, then_dead=False):
    """On cuda:1. Attention comes after a layer has written its KV."""
    seen = 0

    def fault(name, places):
        nonlocal seen
        if "cuda:1" in places:
            seen += name == operation
            if (name == operation and after < seen <= after + times) or (then_dead and seen > after):
                raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    return fault


@pytest.mark.parametrize("kind", ["mistral", "qwen2"])
@pytest.mark.parametrize("weights_device", ["disk", "cpu", "cuda:0"])
def test_the_weights_device_runs_no_kernel(gpus, weights_device, kind, tmp_path):
    model = decoder(kind, **TWO_CARDS | {"weights_device": weights_device})
    assert follows_transformers(model, kind)

    tokens, kv, restored = prompt(301), model.new_kv(), model.new_kv()
    for part in (tokens[:10], tokens[10:300]):
        model.forward(kv, part, logits=False)
    offsets = [plane * 300 * kv.shape.row_bytes for plane in range(2 * LAYERS + 1)]
    with (tmp_path / "rows").open("w+b") as file:
        file.truncate(offsets.pop())
        kv.save(file.fileno(), 300, offsets)
        restored.restore(file.fileno(), 300, offsets)
    assert close(model.forward(restored, tokens[300:], logits=True), expected(tokens, kind)[-1])

    assert str(kv.device) == weights_device.replace("disk", "cpu")
    assert gpus.kernels["cuda:0"] == gpus.pageable_copies == 0 < gpus.kernels["cuda:1"]
    assert model.runner.memory()["prefetched"] > LAYERS


def test_verification_logs_each_card_and_names_a_missing_one(gpus):
    with capture_logs() as logs:
        decoder(**TWO_CARDS)
    assert [(log["name"], log["capability"], log["memory"]) for log in logs[:2]] == [
        (f"cuda:{card} (Pretend)", "6.1", 1 << 30) for card in (0, 1)
    ]
    with pytest.raises(SetupError, match=r"compute device is cuda:2, but torch \S+ sees 2 GPUs"):
        decoder(compute_device="cuda:2")


ATTENTION = "scaled_dot_product_attention"
FAULTS = [
    pytest.param({"operation": ATTENTION, "after": 5}, (1, 0, "cuda:1"), id="a kernel, once"),
    pytest.param({"operation": ATTENTION, "after": 5, "times": 2}, (1, 1, "cpu"), id="a kernel, again"),
    pytest.param({"operation": ATTENTION, "after": 6, "then_dead": True}, (1, 1, "cpu"), id="the whole card"),
    pytest.param({"operation": "copy_", "after": 20}, (1, 0, "cuda:1"), id="a copy in the background"),
]


@pytest.mark.parametrize(("fault", "outcome"), FAULTS)
def test_a_device_error_retries_the_layer_and_then_falls_back(gpus, fault, outcome):
    model = decoder(**TWO_CARDS)
    gpus.fault = failing(**fault)
    assert follows_transformers(model)
    statistics = model.runner.statistics
    assert (min(1, statistics.retries), statistics.fallbacks, str(model.runner.device)) == outcome
    assert gpus.kernels["cuda:0"] == 0


def test_without_a_fallback_the_error_is_raised(gpus):
    model = decoder(**TWO_CARDS, fallback_device="none")
    gpus.fault, kv = failing(ATTENTION, after=1, times=2), model.new_kv()
    with pytest.raises(RuntimeError, match="no kernel image"):
        model.forward(kv, prompt(5), logits=True)
    assert kv.length == 0


@pytest.mark.parametrize(("fault", "outcome"), FAULTS)
def test_a_wrapped_model_survives_device_errors_with_its_cache_intact(gpus, fault, outcome):
    ids, options = (
        torch.tensor([prompt(30)]),
        {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True},
    )
    wanted = reference("mistral").generate(ids, **options)
    model = loaded("mistral")
    with Streamer(model, **TWO_CARDS | {"memory_budget": 2 * BUDGET - 100_000}) as streamer:
        gpus.fault = failing(**fault)
        got, stats = model.generate(ids, **options), streamer.stats()
        assert str(model.device) == "cuda:0"
    assert close(torch.cat(got.logits), torch.cat(wanted.logits))
    assert (stats["retries"], stats["fallbacks"], stats["memory"]["device"]) == outcome
    assert stats["layers_routed"] == 4 * LAYERS
    assert gpus.kernels["cuda:0"] == 0
    assert str(model.device) == "cpu"
