"""What a release has stored must open, whole, in every later one. Never write these fixtures again: add new ones."""

import json
import shutil
from pathlib import Path

import pytest

from harness.conversations import WITH_LOGPROBS, computed, matches_cold_run
from harness.processes import BareEngine
from tiny_models import tiny_model

STORE = Path(__file__).parent / "fixtures" / "store-v1"


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_store_in_format_1_opens_whole_and_serves_its_prompts(kind, up, start, engine, tmp_path):
    shutil.copytree(STORE, tmp_path / "data" / "workers" / "0")
    bare, mesh = start(BareEngine(engine, tiny_model(kind), tmp_path)), up(model=tiny_model(kind))
    (checked,) = mesh.post("/admin/cache/verify")["workers"]
    assert (checked["chunks"], checked["damaged"]) == (len(list(STORE.glob("chunks-v1/*.chunk"))), 0)
    for prompt in json.loads((STORE / "prompts.json").read_text())[kind]:
        reply = mesh.chat(prompt["messages"], **WITH_LOGPROBS)
        assert computed(reply) <= 16 < prompt["tokens"]
        assert matches_cold_run(reply, prompt["messages"], bare.ready())
