"""The line parser, and the ways between text and tokens."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from kvmesh.errors import BadRequest, SetupError
from kvmesh.prefix import Tokens
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker.engine import Request
from kvmesh_worker.pipe import pauses, protocol
from kvmesh_worker.pipe.conversation import Conversation, continued
from kvmesh_worker.pipe.prompts import Prompts
from kvmesh_worker.pipe.reply_text import ReplyText
from kvmesh_worker.pipe.template import ChatTemplate
from kvmesh_worker.pipe.vocabulary import Vocabulary
from tiny_safetensors import tiny_safetensors

WORDS = [b"TOKEN", b"DONE", b"ERROR", b"STATS", b"TRIM_OK", b"READY", b"[engine] features", b" ", b"\r", b"12", b"-1"]
WORDS += [b"0.50", b"nan", b"9" * 5000, b"{", b"}", b'"context":', b'{"a":1}', b'"\\ud800"', "٣".encode(), b"\xff"]
texts = st.text("ab tea\né😀", max_size=12)


@given(st.lists(st.sampled_from(WORDS) | st.binary(max_size=4), max_size=8).map(b"".join))
def test_any_line_is_understood_or_called_nonsense(data):
    try:
        line = protocol.parse(data)
    except protocol.Nonsense:
        return
    assert isinstance(line, protocol.Line)
    assert line == protocol.parse(data + b"\r\n")


@given(st.integers(0, 10**6), st.floats(0, 1e9), st.sampled_from(["{:.2f}", "{:g}"]), st.binary(min_size=1, max_size=3))
def test_a_token_line_gives_its_token_and_no_other_after_damage(token, milliseconds, form, damage):
    line = f"TOKEN {token} {form.format(milliseconds if milliseconds > 1e-9 else 0)}".encode()
    assert protocol.parse(line + b"\n") == protocol.Token(token)
    if not (damage.isdigit() or any(bytes([byte]).isspace() for byte in damage)):
        with pytest.raises(protocol.Nonsense):
            protocol.parse(line[:6] + damage + line[6:])


@given(texts, st.lists(texts.filter(bool), max_size=2), st.integers(1, 5))
def test_a_reply_ends_before_its_stop_string_however_it_is_cut(text, stops, size):
    reply, data, sent = ReplyText(stops), text.encode(), ""
    for at in range(0, len(data), size):
        sent += "" if reply.stopped_by else reply.add(data[at : at + size])
    sent += reply.rest()
    assert bool(reply.stopped_by) == any(stop in text for stop in stops)
    assert text.startswith(sent + reply.stopped_by) if reply.stopped_by else sent == text
    assert not any(stop in sent for stop in stops)


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(tiny_safetensors() / "tokenizer.json")


@given(texts, texts, texts.filter(bool))
def test_a_continuation_keeps_what_is_held_and_spells_the_same_text(vocabulary, asked, said, more):
    prompt, whole = map(Tokens.of, vocabulary.encode([asked, asked + said + more]))
    held = prompt + Tokens.of([vocabulary.ids[bytes([byte])] for byte in said.encode()])
    tokens = continued(Conversation(held, prompt, len(prompt)), whole, vocabulary)
    assert tokens[: len(held)] == held
    assert b"".join(map(vocabulary.piece, tokens.ids())).decode() == asked + said + more


def test_a_special_token_is_not_continued_by_its_spelling(vocabulary):
    special = Tokens.of(vocabulary.encode(["<|im_end|>"])[0])
    spelled = Tokens.of([vocabulary.ids[bytes([byte])] for byte in b"<|im_end|> more"])
    assert continued(Conversation(special, special, 1), spelled, vocabulary) == spelled


@given(texts, texts.filter(bool))
def test_the_token_that_completes_a_stop_string_pauses_the_engine(vocabulary, before, stop):
    reply, pausing = ReplyText([stop]), pauses.at_stop_strings(vocabulary, (stop,))
    for token in vocabulary.encode([before + stop + "a"])[0]:
        reply.add(vocabulary.shown(token))
        if reply.stopped_by:
            break
    assert token in pausing


@pytest.mark.parametrize(("most", "token_seconds", "paused"), [(256, 0.001, False), (256, 0.1, True), (2000, 0, True)])
def test_only_a_reply_that_is_soon_over_runs_without_pauses(vocabulary, most, token_seconds, paused):
    assert (vocabulary.ids[b"."] in pauses.needed(vocabulary, (), most, token_seconds)) == paused


def sentencepiece(folder, **settings):
    names = ["<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({name: at for at, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(names[:2])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": {"content": "<s>"}, **settings}), "utf-8-sig"
    )
    (folder / "generation_config.json").write_text('{"eos_token_id": [4]}')
    vocabulary = Vocabulary(folder / "tokenizer.json")
    return Prompts(vocabulary, ChatTemplate(vocabulary), len(names))


async def rendered(prompts, endpoint=pb.ENDPOINT_CHAT, **body):
    ids = (await prompts.render(Request.decode(endpoint, json.dumps(body).encode()))).ids()
    return ids, b"".join(map(prompts.vocabulary.piece, ids)).decode()


async def test_sentencepiece_keeps_spaces_bytes_and_one_first_token(tmp_path):
    prompts = sentencepiece(tmp_path, chat_template="{{ bos_token }}{{ messages[0].content | trim }}</s>")
    ids, text = await rendered(prompts, messages=[{"role": "user", "content": " a </s> é<s>b "}])
    assert (text, ids.count(0), ids.count(1)) == ("<s>a </s> é<s>b</s>", 1, 1)
    for prompt in ("a", "<s> a"):
        assert (await rendered(prompts, pb.ENDPOINT_COMPLETION, prompt=prompt))[0] == [0, 5]
    assert prompts.vocabulary.endings == {1, 4}


async def test_without_a_template_a_chat_is_a_plain_dialogue(tmp_path):
    turns = [("developer", "Be brief."), ("user", "Hi"), ("assistant", " Hello"), ("user", "Bye"), ("assistant", " So")]
    _, text = await rendered(sentencepiece(tmp_path), messages=[{"role": r, "content": c} for r, c in turns])
    assert text == " System: Be brief.\nUser: Hi\nAssistant: Hello\nUser: Bye\nAssistant: So"


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{{ messages.__class__.__mro__[1] }}"])
async def test_a_template_may_refuse_but_not_leave_its_sandbox(tmp_path, template):
    with pytest.raises(BadRequest, match="the chat template refuses"):
        await rendered(sentencepiece(tmp_path, chat_template=template), messages=[{"role": "user", "content": "a"}])


def test_a_file_that_is_no_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(SetupError, match=r"tokenizer\.json is not a tokenizer"):
        Vocabulary(tmp_path / "tokenizer.json")
