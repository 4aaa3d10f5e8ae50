"""One behaviour suite for every kind of model and KV setting."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.conversations import COLD_TOLERANCE, WITH_LOGPROBS, Ledger, computed, distance, reused, system, user
from harness.processes import BareEngine, eventually, wrapper
from tiny_models import CHAT_TEMPLATE, tiny_model

REPLY = 32
# The previous reply, and the tokens between a turn's checkpoint and the end of its prompt.
SPARE = REPLY + 16
NO_FLASH = ("-fa", "off")
QUANTIZED = ("-ctk", "q8_0", "-ctv", "q8_0", "-fa", "on")
STORAGE = {"gemma3": "rows and checkpoints", "lfm2": "rows and checkpoints", "mamba": "checkpoints"}
CASES = [
    *((model, ()) for model in ("gemma3", "lfm2")),
    *(("llama", flags) for flags in (NO_FLASH, QUANTIZED)),
    *(
        pytest.param(model, flags, marks=pytest.mark.slow)
        for model in ("gemma3", "lfm2", "mamba")
        for flags in (NO_FLASH, QUANTIZED)
    ),
    *(pytest.param(model, (), marks=pytest.mark.slow) for model in ("llama", "mamba", "deepseek2", "qwen2vl")),
    pytest.param("gemma3", ("--swa-full",), marks=pytest.mark.slow),
]


class Suite:
    def __init__(self, mesh, bare, tolerance=COLD_TOLERANCE):
        self.mesh, self.bare, self.tolerance = mesh, bare, tolerance
        self.ledger = Ledger(bare)

    def turn(self, messages, spare=SPARE):
        reply = self.ledger.turn(self.mesh, messages, spare=spare, max_tokens=REPLY)
        assert distance(reply, self.bare.cold(messages[:-1], max_tokens=1, **WITH_LOGPROBS)) < self.tolerance
        return reply

    def round(self, conversations, number):
        for index, messages in enumerate(conversations):
            # One client replays replies as they were generated; the other drops most, as is done with reasoning.
            if index and number:
                messages[-1]["content"] = messages[-1]["content"][-10:]
            messages.append(user((index, number)))
            self.turn(messages)

    def run(self):
        mesh, (first, second) = self.mesh, (worker["id"] for worker in self.mesh.workers())
        mesh.http.post(f"/admin/workers/{second}/drain")
        conversations = [[system("shared", 100)], [system("shared", 100)], []]
        # With one slot, each turn evicts the one before.
        self.round(conversations, 0)
        self.round(conversations, 1)
        for number in (2, 3):
            self.round(conversations[-1:], number)
            conversations[-1][-1]["content"] += " and more"

        mesh.http.post(f"/admin/workers/{second}/resume")
        mesh.http.post(f"/admin/workers/{first}/drain")
        self.round(conversations, 4)
        mesh.restart()
        self.round(conversations, 5)

        again = conversations[0][:-1]
        for _ in range(3):
            assert computed(mesh.chat(again, max_tokens=1)) <= 16
        assert "restarting the engine" not in mesh.log.read_text()
        assert "could not" not in mesh.log.read_text()


@pytest.mark.parametrize(("architecture", "flags"), CASES, ids=lambda case: "".join(case) or "default")
def test_a_turn_is_reused_after_eviction_a_move_and_a_restart(up, start, engine, tmp_path, architecture, flags):
    model = tiny_model(architecture)
    bare, mesh = start(BareEngine(engine, model, tmp_path, *flags)), up(*flags, model=model, workers=2, slots=1)
    assert {worker["storage"] for worker in mesh.workers()} == {STORAGE.get(architecture, "rows")}
    # Quantizing turns a rounding difference into a whole step.
    Suite(mesh, bare.ready(), COLD_TOLERANCE * (3 if flags == QUANTIZED else 1)).run()


@pytest.mark.parametrize("architecture", ["llama", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_a_format_that_we_do_not_know_is_stored_whole(up, start, engine, tmp_path, architecture):
    model, relay = tiny_model(architecture), Path(__file__).parent / "harness/faulty_engine.py"
    env = {"REAL_ENGINE": str(engine), "RECORD": str(tmp_path / "record"), "NEWER_FORMAT": "1"}
    script = wrapper(tmp_path, f'exec "{sys.executable}" "{relay}" "$@"')
    mesh = up(model=model, llama_server=script, workers=2, slots=1, env=env)
    assert {worker["storage"] for worker in mesh.workers()} == {"checkpoints"}
    Suite(mesh, start(BareEngine(engine, model, tmp_path)).ready()).run()


@pytest.mark.parametrize(
    "opening", [pytest.param("<|endoftext|>", marks=pytest.mark.slow), "<|endoftext|>" * 12], ids=["short", "long"]
)
def test_a_turn_is_reused_although_the_template_drops_the_end_of_its_prompt(up, start, engine, tmp_path, opening):
    # As one that opens the reply's reasoning does, here also where no reply is asked for.
    model, flags = tiny_model("lfm2"), ("--chat-template", CHAT_TEMPLATE + opening)
    bare, mesh = start(BareEngine(engine, model, tmp_path, *flags)), up(*flags, model=model, slots=1)
    suite, conversations = Suite(mesh, bare.ready()), [[], []]
    for number in range(3):
        for index, messages in enumerate(conversations):
            messages.append(user((index, number), 60))
            suite.turn(messages, spare=16)


@pytest.mark.parametrize("architecture", [pytest.param("gemma3", marks=pytest.mark.slow), "lfm2"])
def test_checkpoints_lie_where_prompts_fork(up, start, engine, tmp_path, architecture):
    model = tiny_model(architecture)
    suite = Suite(up(model=model, workers=2), start(BareEngine(engine, model, tmp_path)).ready())

    prompts = [[system("together", 600), user(number, 10)] for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(suite.mesh.chat, prompts))
    assert sum(map(computed, replies)) <= 1.15 * suite.ledger.unique_tokens(map(suite.bare.tokens, prompts))

    # Nothing marks the end of a document inside a message, so the second question finds the fork for the third.
    document = user("document", 300)["content"]
    for number, question in enumerate(["Who was in the garden?", "Where is the bridge?", "And why at night?"]):
        suite.turn([{"role": "user", "content": f"{document} {question}"}], spare=16 if number == 2 else None)
        eventually(lambda: not any(worker["unsaved_tokens"] for worker in suite.mesh.workers()))

    history = []
    for number in range(4):
        history.append(user(("history", number), 40))
        suite.turn(history)
        eventually(lambda: not any(worker["unsaved_tokens"] for worker in suite.mesh.workers()))
    assert reused(suite.turn([*history[:4], user("edited")], spare=None)) >= len(suite.bare.tokens(history[:3])) - 16
