"""What the engine's tests share. Importing it skips a module where torch is missing."""

from functools import cache
from random import Random

import pytest

from tiny_safetensors import tiny_safetensors

torch = pytest.importorskip("torch")

import transformers  # noqa: E402

from kvmesh_cli.provision.safetensors_model import resolve  # noqa: E402
from kvmesh_engine import StreamConfig  # noqa: E402
from kvmesh_engine.decoder import Decoder  # noqa: E402

# On shared cores, threads that wait for each other take far longer than these tiny kernels.
torch.set_num_threads(1)

# Room for one of a tiny model's four float32 layers, beside two buffers.
BUDGET = 460_000


def prompt(count, seed=0):
    return Random(seed).choices(range(3, 900), k=count)


def decoder(kind="llama", dtype=torch.float32, seed=0, **settings):
    return Decoder(*resolve(str(tiny_safetensors(kind, seed))), StreamConfig(**settings), dtype)


def loaded(kind="llama", dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_safetensors(kind), dtype=dtype).requires_grad_(False)


reference = cache(loaded)


def expected(tokens, kind="llama", dtype=torch.float32):
    """Transformers' logits after each token."""
    return reference(kind, dtype)(torch.tensor([tokens])).logits[0].float()


def close(got, wanted, within=2e-3):
    return (got - wanted).abs().max().item() < within


def follows_transformers(model, kind="llama"):
    """Over a prompt, single tokens, and a second prompt."""
    tokens, kv = prompt(60), model.new_kv()
    wanted = expected(tokens, kind)
    return all(
        close(model.forward(kv, tokens[kv.length : stop], logits=True), wanted[stop - 1]) for stop in (30, 31, 32, 60)
    )
