"""Properties of what reads a client's request: the limits' measures, and each dialect."""

import json
import random
import tracemalloc
from contextlib import suppress

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from kvmesh.errors import BadRequest
from kvmesh.v1 import inference_pb2 as api
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router import limits
from kvmesh_router.conversations import wire
from kvmesh_router.dialects import typed
from kvmesh_router.dialects.messages import MESSAGES
from kvmesh_router.dialects.relayed import native, openai
from kvmesh_router.dialects.responses import RESPONSES
from kvmesh_router.grpc_intake import count_fields

texts = st.text('[]{}()",:\\ a\n\t\r\b\f/世', max_size=8)
values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


def children(value):
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()


def depth(value):
    return isinstance(value, dict | list) + max((depth(child) for _, child in children(value)), default=0)


@given(values, st.booleans())
def test_depth_is_measured_exactly_whatever_the_strings_hold(value, escaped):
    spare = limits.MOST_DEPTH - depth(value)
    deepest = b"[" * spare + json.dumps(value, ensure_ascii=escaped).encode() + b"]" * spare
    limits.check_json(deepest)
    with pytest.raises(BadRequest, match="nested"):
        limits.check_json(b"[%s]" % deepest)


@given(texts)
def test_a_literal_neither_opens_nor_closes_a_grammars_group(text):
    literals = f"{json.dumps(text)} [()\\]] # )(\n"
    limits.check_grammar(f"({literals}" * 128 + ")" * 128)
    with pytest.raises(BadRequest, match="nested"):
        limits.check_grammar(f"({literals}" * 129 + ")" * 129)


def test_a_pattern_is_found_under_any_spelling_and_only_its_groups_count():
    limits.check_schemas(json.dumps({"pattern": r"(\([(])" * 200, "description": "(" * 200}).encode(), "it")
    with pytest.raises(BadRequest, match="nested"):
        limits.check_schemas(b'{"p\\u0061ttern" : "%s"}' % (b"\\u0028[)]" * 129), "it")


SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^(a)$"}}}
TEXT = {"type": "text", "text": "x-anthropic-billing-header: a=b; Hi", "cache_control": {}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SETTINGS = {"model": "m", "stream": True, "seed": 1, "temperature": 0.5, "cache_salt": "s", "logit_bias": {}}
REQUESTS = {
    openai(pb.ENDPOINT_CHAT): {
        "messages": [{"role": "system", "content": [TEXT]}, {"role": "assistant", "tool_calls": [CALL]}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "n": 2,
    },
    native(pb.ENDPOINT_NATIVE_COMPLETION): {"prompt": ["a", [1]], "grammar": 'root ::= ("a")', "json_schema": SCHEMA},
    MESSAGES: {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "data:,"}}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
            {"role": "system", "content": [{"type": "document", "source": {"type": "content", "content": [TEXT]}}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "stop_sequences": ["a"],
        "output_config": {"format": {"schema": SCHEMA}},
    },
    RESPONSES: {
        "input": [
            {"type": "reasoning", "summary": [TEXT]},
            {"type": "function_call", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "custom_tool_call_output", "call_id": "1", "output": [TEXT]},
            {"role": "developer", "content": "Hi"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]}
        ],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}
ODD = [
    "null",
    "true",
    "-1",
    "1e999",
    "9" * 30,
    '""',
    '"text"',
    '"system"',
    '"\\ud83d"',
    '"\udcff"',
    "[]",
    "{}",
    "[[]]",
    "[{}]",
]


def with_one_value_changed(value):
    """The JSON of `value`, with each of its parts in turn replaced by each of ODD."""
    yield from ODD
    for key, child in children(value):
        (marked := value.copy())[key] = "HERE"
        outline = json.dumps(marked)
        yield from (outline.replace('"HERE"', changed) for changed in with_one_value_changed(child))


def translations(dialect, body):
    request, reply = dialect.read(body, b"")
    tasks = [*request.tasks, *(request.plainer().tasks if request.plainer else ())]
    return [task.body for task in tasks], reply.heartbeat() + reply.end()


@pytest.mark.parametrize("dialect", REQUESTS, ids=["chat", "completion", "messages", "responses"])
def test_a_request_with_any_one_fault_is_refused_or_gives_the_engine_json(dialect):
    chance, whole = random.Random(1), json.dumps(SETTINGS | REQUESTS[dialect]).encode()
    assert translations(dialect, whole)[0]
    changed = [text.encode(errors="surrogateescape") for text in with_one_value_changed(json.loads(whole))]
    damaged = [whole[:at] + chance.randbytes(chance.randrange(2)) + whole[at + 1 :] for at in range(len(whole))]
    for body in changed + damaged:
        with suppress(BadRequest):
            bodies, _ = translations(dialect, body)
            assert all(json.loads(each.decode(errors="replace")) for each in bodies)


def test_a_turn_of_a_conversation_with_any_one_fault_is_refused_or_in_range():
    whole = {"message": "Hi", "session_id": "a", "max_new_tokens": 1, "temperature": 1, "top_k": 1, "top_p": 1}
    for text in with_one_value_changed(whole):
        with suppress(BadRequest):
            request = wire.read(text.encode(errors="surrogateescape"), wire.ChatRequest)
            assert request.message.encode()
            assert 1 <= request.max_new_tokens <= 500


@given(
    st.lists(st.tuples(st.sampled_from(["user", "assistant", "system"]), texts.filter(bool)), min_size=1, max_size=6)
)
def test_every_api_gives_the_engine_every_text_in_its_order(said):
    messages = [{"role": role, "content": text} for role, text in said]
    requests = (
        MESSAGES.read(json.dumps({"messages": messages}).encode(), b"")[0],
        RESPONSES.read(json.dumps({"input": messages}).encode(), b"")[0],
        typed.read_chat(api.ChatRequest(messages=messages), b""),
    )
    for request in (*requests, *(each.plainer() for each in requests if each.plainer)):
        sent = "".join(message["content"] for message in json.loads(next(request.tasks).body)["messages"])
        assert sent.replace("\n", "") == "".join(text for _, text in said).replace("\n", "")


def fields_in(message):
    lists = ((field, value if field.is_repeated else [value]) for field, value in message.ListFields())
    return sum(1 + (fields_in(each) if field.message_type else 0) for field, items in lists for each in items)


def test_a_grpc_messages_fields_are_counted_as_protobuf_reads_them_and_damage_is_refused():
    message = {"role": "user", "content": "a" * 200, "images": ["", "b"], "tool_calls": [{}, {"index": 300}]}
    request = api.WarmRequest(chat={"messages": [message, {}], "sampling": {"temperature": 1, "seed": 2}})
    whole, chance = request.SerializeToString(), random.Random(1)
    assert count_fields(memoryview(whole), request.DESCRIPTOR) == fields_in(request)
    for at in list(range(len(whole))) * 5:
        damaged = whole[:at] + chance.randbytes(1) + whole[at + 1 :]
        with suppress(DecodeError):
            assert count_fields(memoryview(damaged), request.DESCRIPTOR) >= fields_in(request.FromString(damaged))


@pytest.mark.parametrize("role", ["assistant", "system"])
@pytest.mark.parametrize(("dialect", "name"), [(MESSAGES, "messages"), (RESPONSES, "input")], ids=["messages", "input"])
def test_translation_takes_a_fixed_multiple_of_the_bodys_memory(dialect, name, role):
    for count in (100, 1_000):
        messages = [{"role": "user", "content": "Hi"}, *[{"role": role, "content": "a" * 500}] * count]
        body = json.dumps({name: messages}).encode()
        tracemalloc.start()
        translations(dialect, body)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 12 * len(body)
