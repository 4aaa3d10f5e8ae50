"""The engine keeps to the line protocol, whatever it is sent."""

import json
import os
import re
from queue import SimpleQueue
from threading import Event, Thread

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_tools import BUDGET, decoder, expected, prompt, reference, torch, transformers
from kvmesh_engine import decoder as decoder_module
from kvmesh_engine.conversations import Conversations
from kvmesh_engine.server import serve
from tiny_safetensors import LAYERS

CONTEXT = 700


@pytest.fixture(scope="module")
def streamed():
    return decoder(memory_budget=BUDGET, max_seq_len=CONTEXT)


class Host:
    """Talks to an engine in a thread. `on_line` runs in that thread."""

    def __init__(self, model, hashes=()):
        self._input, self._output = SimpleQueue(), SimpleQueue()
        self.on_line = lambda line: None
        self._thread = Thread(target=serve, args=(Conversations(model, 3, hashes), self._lines(), self._say))
        self._thread.start()
        self.features = json.loads(self._output.get().removeprefix("[engine] features "))
        assert self._output.get() == "READY"

    def _lines(self):
        for line, read in iter(self._input.get, None):
            yield line
            read.set()

    def _say(self, line):
        self._output.put(line)
        self.on_line(line)

    def interrupt(self, line):
        """Returns once the engine has read it."""
        self._input.put((line.encode(), read := Event()))
        read.wait()

    def ask(self, line):
        """The tokens and the last line."""
        self.interrupt(line)
        tokens = []
        while found := re.fullmatch(r"TOKEN (\d+) \d+\.\d\d", last := self._output.get(timeout=60)):
            tokens.append(int(found[1]))
        return tokens, last

    def request(self, id, tokens, max_new, sampling="0|0", stop="", more=""):
        """The tokens, and how many are held."""
        got, last = self.ask(f"REQUEST|{id}|{joined(tokens)}|{max_new}|{sampling}|{stop}{more}")
        count, held = re.fullmatch(r"DONE (\d+) \d+\.\d\d (\d+) \d+\.\d\d", last).groups()
        assert int(count) == len(got)
        return got, int(held)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._input.put(None)
        self._thread.join()


@pytest.fixture
def host(streamed):
    with Host(streamed) as host:
        yield host


def joined(numbers):
    return ",".join(map(str, numbers))


def continues(history, reply):
    """Whether the reply is transformers' greedy one."""
    return bool(reply) and expected(history + reply[:-1]).argmax(-1).tolist()[len(history) - 1 :] == reply


def test_conversations_go_on_from_their_own_tokens(host):
    histories = {"a": [], "b": []}
    for turn, id in enumerate("abab"):
        histories[id] += prompt(20, turn)
        reply, held = host.request(id, prompt(20, turn), 5)
        assert continues(histories[id], reply)
        histories[id] += reply
        assert held == len(histories[id])


def test_a_stop_token_is_emitted_but_not_held(host):
    free, _ = host.request("a", prompt(10), 5)
    assert host.request("b", prompt(10), 9, stop=f"7,{free[2]}") == (free[:3], 12)
    assert continues([*prompt(10), *free[:2], 5], host.request("b", [5], 4)[0])


def test_a_full_window_ends_a_reply_and_refuses_more(host):
    assert host.ask(f"REQUEST|a|{joined(prompt(CONTEXT))}|1|0|0|")[1] == "ERROR context_window_full"
    assert host.request("a", prompt(CONTEXT - 4), 0) == ([], CONTEXT - 4)
    reply, held = host.request("a", [5], 50)
    assert continues([*prompt(CONTEXT - 4), 5], reply)
    assert (len(reply), held) == (3, CONTEXT)
    assert host.ask("REQUEST|a|5|1|0|0|")[1] == "ERROR context_window_full"


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("REQUEST|a|5|1|0|0", "bad_request_format"),
        ("REQUEST|a|5,x|1|0|0|", "bad_request_format"),
        ("REQUEST|a|5|1|nan|0|", "bad_request_format"),
        ("TRIM|a|-1", "bad_request_format"),
        ("REQUEST|a||1|0|0|", "no_tokens"),
        ("REQUEST|a|5,99999|1|0|0|", "token_out_of_range"),
        ("REQUEST|a|-1|1|0|0|", "token_out_of_range"),
        ("REQUEST|a|5|1|1|0||top_p=2", "bad_setting"),
        ("REQUEST|a|5|1|1|0||mirostat=1", "bad_setting"),
        ("SAVE|a|13|0|/nowhere", "only 12 tokens are held"),
        ("HELLO", "unknown_cmd"),
    ],
)
def test_a_refused_line_leaves_the_conversation_alone(host, line, error):
    reply, _ = host.request("a", prompt(10), 2)
    assert host.ask(line) == ([], f"ERROR {error}")
    assert continues([*prompt(10), *reply, 5], host.request("a", [5], 3)[0])


def test_it_never_evicts(host):
    for id in "abc":
        host.request(id, [5], 1)
    assert host.ask("REQUEST|d|5|1|0|0|")[1] == "ERROR too_many_conversations"
    assert host.ask("RESET|b")[1] == host.ask("RESET|unknown\r\n")[1] == "RESET_OK"
    assert host.request("d", [5], 1)[1] == 2
    assert host.request("a", [5], 1)[1] == 4


def test_a_seed_repeats_a_reply(host):
    replies = [
        host.request(id, [5], 12, "1|40", more=f"|top_p=0.9,seed={s}") for id, s in zip("abc", "778", strict=True)
    ]
    assert replies[0] == replies[1] != replies[2]


@pytest.mark.parametrize("keep", [0, 7, 12, 13, 99])
def test_trim_keeps_a_prefix(host, keep):
    kept = (prompt(10) + host.request("a", prompt(10), 3)[0])[:keep]
    assert host.ask(f"TRIM|a|{keep}")[1] == f"TRIM_OK {len(kept)}"
    assert continues([*kept, 5], host.request("a", [5], 4)[0])
    assert host.ask("TRIM|unknown|3")[1] == "TRIM_OK 0"


def test_cancel_ends_its_own_reply_and_no_other(host):
    host.on_line = lambda line: line.startswith("TOKEN") and host.interrupt("CANCEL|a")
    reply, held = host.request("a", prompt(10), 500)
    assert (len(reply), held) == (1, 11)
    assert len(host.request("b", prompt(10), 3)[0]) == 3
    host.on_line = lambda line: None
    more, _ = host.request("a", [5], 4)
    assert len(more) == 4
    assert continues([*prompt(10), *reply, 5], more)


def test_cancel_stops_a_prompt_and_says_how_much_of_it_is_held(monkeypatch):
    run_layer, tokens = decoder_module.run_layer, prompt(600)

    def cancelling(model, number, weights, batch, *rest):
        if (number, batch.start) == (1, 256):
            host.interrupt("CANCEL|a")
        return run_layer(model, number, weights, batch, *rest)

    with Host(decoder()) as host:
        with monkeypatch.context() as patch:
            patch.setattr(decoder_module, "run_layer", cancelling)
            assert host.request("a", tokens, 5) == ([], 256)
        assert continues(tokens[:300], host.request("a", tokens[256:300], 3)[0])


def test_saved_rows_are_transformers_kv_and_restore_in_another_engine(host, tmp_path):
    history = prompt(20) + host.request("a", prompt(20), 3)[0]
    planes, gap = host.features["planes"], 5
    size = planes[0][1] * len(history)
    offsets = [gap + plane * (size + gap) for plane in range(len(planes))]
    file = tmp_path / "a |ü.bin"
    file.write_bytes(b"\xaa" * (offsets[-1] + size + gap))
    assert host.ask(f"SAVE|a|{len(history)}|{joined(offsets)}|{file}")[1] == "SAVE_OK"

    data, kv = file.read_bytes(), transformers.DynamicCache()
    reference()(torch.tensor([history]), cache=kv)
    wanted = [layer.keys for layer in kv.layers] + [layer.values for layer in kv.layers]
    for offset, plane in zip(offsets, wanted, strict=True):
        rows = np.frombuffer(data[offset : offset + size], "<f4")
        assert np.allclose(rows, plane[0].transpose(0, 1).flatten(), atol=1e-3)
        assert data[offset - gap : offset] == data[offset + size : offset + size + gap] == b"\xaa" * gap

    with Host(decoder()) as other:
        other.request("b", prompt(30, 1), 2)
        assert other.ask(f"RESTORE|b|22|{joined(offsets)}|{file}")[1] == "RESTORE_OK"
        assert continues([*history[:22], 5], other.request("b", [5], 4)[0])


def test_a_failed_restore_empties_the_conversation(host, tmp_path):
    (tmp_path / "short").write_bytes(bytes(100))
    os.mkfifo(tmp_path / "pipe")
    for name in ("short", "pipe", "missing", ""):
        host.request("a", prompt(5), 1)
        assert host.ask(f"SAVE|a|5|{joined([0] * 2 * LAYERS)}|{tmp_path / name}")[1].startswith("ERROR ")
        assert host.ask(f"RESTORE|a|5|{joined([0] * 2 * LAYERS)}|{tmp_path / name}")[1].startswith("ERROR ")
        assert host.ask("TRIM|a|99")[1] == "TRIM_OK 0"
    assert (tmp_path / "short").read_bytes() == bytes(100)
    assert not (tmp_path / "missing").exists()


def test_the_identity_changes_only_with_the_rows():
    def identity(hashes=("a",), **settings):
        with Host(decoder(**settings), hashes) as host:
            return host.features["identity"]

    assert identity() == identity(weights_device="cpu", memory_budget=BUDGET, max_seq_len=99)
    assert len({identity(), identity(["b"]), identity(dtype=torch.bfloat16), identity(kind="mistral")}) == 4


def test_a_layer_that_keeps_failing_fails_the_request_and_is_never_skipped(monkeypatch):
    run_layer = decoder_module.run_layer

    def failing(model, number, weights, batch, *rest):
        if number == 2 and batch.start > 13:
            raise torch.OutOfMemoryError("no\nroom")
        return run_layer(model, number, weights, batch, *rest)

    with Host(decoder(retries=2)) as host:
        reply, _ = host.request("a", prompt(10), 2)
        with monkeypatch.context() as patch:
            patch.setattr(decoder_module, "run_layer", failing)
            assert host.ask("REQUEST|a|5|9|0|0|")[1] == "ERROR no room"
        assert continues([*prompt(10), *reply, 6], host.request("a", [6], 3)[0])
        stats = json.loads(host.ask("STATS")[1].removeprefix("STATS "))
    assert (stats["errors_caught"], stats["retries"], stats["kv_cache"]["tokens"]) == (3, 2, 15)


NUMBERS = st.sampled_from(["0", "1", "2", "3", "3", "5", "5", "-1", "", " 4 ", "9" * 30, "1e999", "nan", "0.5", "x"])
LISTS = st.lists(NUMBERS, max_size=2).map(",".join) | st.sampled_from(["5,6", joined([0] * 2 * LAYERS)])
IDS = st.sampled_from(["a", "b", "c", "d", "", "é", "\0"])
SETTINGS = st.lists(st.tuples(st.sampled_from(["top_p", "min_p", "seed", ""]), NUMBERS).map("=".join), max_size=2)
COMMANDS = st.one_of(
    st.tuples(st.just("REQUEST"), IDS, LISTS, NUMBERS, NUMBERS, NUMBERS, LISTS, SETTINGS.map(",".join)),
    st.tuples(st.just("REQUEST"), IDS, st.just("5,6|2"), NUMBERS, NUMBERS, LISTS),
    st.tuples(
        st.sampled_from(["SAVE", "RESTORE"]), IDS, NUMBERS, LISTS, st.sampled_from(["rows", "no", ".", "", "\0"])
    ),
    st.tuples(st.sampled_from(["TRIM", "RESET", "CANCEL", "STATS", "REQUEST"]), IDS, NUMBERS)
    .map(list)
    .flatmap(lambda fields: st.sampled_from([fields[:1], fields[:2], fields])),
)
LINES = COMMANDS.map(lambda fields: "|".join(fields).encode()) | st.binary(max_size=9).filter(lambda b: b"\n" not in b)


@pytest.fixture(scope="module")
def narrow():
    return decoder(memory_budget=BUDGET, max_seq_len=12)


@settings(max_examples=150)
@given(st.lists(LINES, min_size=4, max_size=12))
def test_no_line_kills_or_desynchronises_the_engine(narrow, tmp_path, monkeypatch, lines):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows").write_bytes(b"\xff" * 4096)
    ending = [*(f"RESET|{id}".encode() for id in ["a", "b", "c", "d", "", "é", "\0"]), b"REQUEST|z|5,6|3|0|0|"]
    output = []
    serve(Conversations(narrow, 3, []), [line + b"\n" for line in lines + ending], output.append)
    asked = [line for line in lines + ending if line.strip() and line.rstrip(b"\r").split(b"|")[0] != b"CANCEL"]
    answers = [line for line in output[2:] if not line.startswith("TOKEN ")]
    assert all(len(line.splitlines()) == 1 for line in output)
    for line, answer in zip(asked, answers, strict=True):
        verb = line.split(b"|")[0].decode(errors="replace")
        assert answer.split()[0] in ("ERROR", {"REQUEST": "DONE", "STATS": "STATS"}.get(verb, f"{verb}_OK"))
    assert continues([5, 6], [int(line.split()[1]) for line in output[-4:-1]])
