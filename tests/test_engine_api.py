"""A wrapped model answers as it did before."""

import pytest
import structlog

from engine_tools import close, expected, loaded, prompt, reference, torch, transformers
from kvmesh.errors import SetupError
from kvmesh_engine import StreamConfig, Streamer
from tiny_safetensors import KINDS, KV_HEADS, LAYERS

IDS = torch.tensor([prompt(30)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weights_device", [None, "disk"])
def test_calls_and_generate_give_what_they_gave(kind, weights_device):
    model, ids = loaded(kind), torch.tensor([prompt(30), prompt(30, 1)])
    mask = (torch.arange(30) >= torch.tensor([[0], [9]])).long()
    given = {"attention_mask": mask, "position_ids": mask.cumsum(1)}
    logits, reply = model(ids, **given).logits, model.generate(ids, attention_mask=mask, max_new_tokens=4)
    with Streamer(model, weights_device=weights_device, memory_budget="550kB") as streamer:
        assert close(model(ids, **given).logits, logits, 1e-4)
        assert close(streamer(ids, *given.values()).logits, logits, 1e-4)
        assert model.generate(ids, attention_mask=mask, max_new_tokens=4).equal(reply)
        stats = streamer.stats()
    assert stats["layers_routed"] == 6 * LAYERS
    assert stats["memory"]["streamed_layers"] > 0
    assert stats["memory"]["planned_bytes"] <= 550_000
    assert close(model(ids, **given).logits, logits, 1e-4)


def test_it_streams_only_while_attached_and_enabled():
    model = loaded()
    streamer = Streamer(model, StreamConfig(enabled=False, mode="layer"))
    for step, streams in [
        (streamer.attach, False),
        (streamer.enable, True),
        (streamer.attach, True),
        (streamer.disable, False),
        (streamer.enable, True),
        (streamer.detach, False),
        (streamer.enable, False),
    ]:
        step()
        streamer.reset_stats()
        assert close(model(IDS).logits[0], expected(prompt(30)))
        assert streamer.stats()["layers_routed"] == LAYERS * streams
    streamer(IDS)
    assert (streamer.stats()["layers_routed"], streamer.attached) == (LAYERS, False)
    assert streamer.config is model.config


def test_an_error_of_the_callers_is_not_retried_and_the_model_is_left_as_it_was():
    model = loaded()
    parameters = list(model.parameters())
    with pytest.raises(RuntimeError, match="size"), Streamer(model, weights_device="disk", mode="layer") as streamer:
        model(IDS, position_ids=torch.arange(3)[None])
    assert streamer.stats()["errors_caught"] == 0
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())
    assert close(model(IDS).logits[0], expected(prompt(30)))


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_retried_layer_does_not_append_to_kv_twice(kind):
    model, calls = loaded(), iter(range(99))

    def fail_every_other_time(*_):
        if next(calls) % 2 == 0:
            raise torch.OutOfMemoryError

    model.model.layers[1].mlp.register_forward_pre_hook(fail_every_other_time)
    kv = transformers.DynamicCache() if kind == "dynamic" else transformers.StaticCache(model.config, 40)
    with Streamer(model, mode="layer") as streamer:
        logits = [model(part, cache=kv).logits[0] for part in IDS.split([20, 1, 9], 1)]
    assert close(torch.cat(logits), expected(prompt(30)))
    assert streamer.stats()["retries"] == 3


@pytest.mark.parametrize("kind", ["mistral", "qwen3"])
def test_an_allocated_cache_carries_a_sequence_from_call_to_call(kind):
    with Streamer(loaded(kind), mode="layer", max_seq_len=30) as streamer:
        assert "kv_cache" not in streamer.stats()
        shape = streamer.allocate_kv().shape
        logits = [streamer(part).logits[0] for part in IDS.split([20, 1, 9], 1)]
        with pytest.raises(ValueError, match="31 tokens"):
            streamer(IDS[:, :1])
        facts = streamer.stats()["kv_cache"]
    assert close(torch.cat(logits), expected(prompt(30), kind), 0.1)
    assert (facts["tokens"], facts["dtype"], facts["heads"]) == (30, "float16", KV_HEADS)
    assert facts["bytes"] == 2 * LAYERS * 30 * KV_HEADS * shape.head_size * 2


def test_complete_returns_new_ids_up_to_the_end():
    wanted = reference().generate(IDS, max_new_tokens=6)[:, 30:]
    streamer = Streamer(loaded(), mode="layer", max_seq_len=36)
    assert streamer.complete(IDS, temperature=0).equal(wanted)
    assert streamer.complete(IDS, top_p=1e-6).equal(wanted)
    assert streamer.complete(IDS, temperature=0, eos_token_id=int(wanted[0, 1])).equal(wanted[:, :2])
    torch.manual_seed(0)
    assert not streamer.complete(IDS).equal(wanted)
    with pytest.raises(ValueError, match="max_seq_len"):
        streamer(torch.tensor([prompt(37)]))


def test_any_model_with_layers_can_be_wrapped():
    class Stack(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.GRUCell(8, 8) for _ in range(3))

        def forward(self, x):
            return [x := layer(x) for layer in self.layers]

    model, x = Stack(), torch.randn(2, 8)
    wanted = model(x)[-1]
    with Streamer(model, mode="layer") as streamer:
        got = model(x)[-1]
        with pytest.raises(SetupError, match="another Streamer"):
            Streamer(model).attach()
    assert close(got, wanted, 1e-5)
    assert (got.requires_grad, streamer.stats()["layers_routed"]) == (False, 3)
    with pytest.raises(SetupError, match=r"no modules named layers\.N"):
        Streamer(torch.nn.Linear(2, 2)).attach()


@pytest.mark.parametrize("weights_device", [None, "disk"])
def test_a_model_that_streamed_in_inference_mode_can_still_be_trained(weights_device):
    model = loaded().requires_grad_(True)
    with torch.inference_mode():
        assert close(Streamer(model, weights_device=weights_device, mode="layer")(IDS).logits[0], expected(prompt(30)))
    model(IDS, labels=IDS).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_program_without_structlog_gets_standard_logs_and_a_clean_stdout(monkeypatch, capsys, caplog):
    monkeypatch.setattr(structlog, "is_configured", lambda: False)
    with caplog.at_level("INFO", "kvmesh_engine"), Streamer(loaded()):
        assert "event=device role=compute name=cpu" in caplog.text
    assert not capsys.readouterr().out
