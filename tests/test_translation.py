"""Messages and Responses to and from the engine's chat, for what the tiny models cannot be made to say."""

import json
from contextlib import suppress

import pytest
from anthropic.types import Message
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response

from kvmesh.errors import BadGateway, BadRequest
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router.dialects.dialect import Enough
from kvmesh_router.dialects.messages import MESSAGES
from kvmesh_router.dialects.relayed import openai
from kvmesh_router.dialects.responses import RESPONSES
from sdk_types import checked_events

CHAT = openai(pb.ENDPOINT_CHAT)
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "string"}}}
PICTURE = "data:image/png;base64,AAAA"
MARK = {"cache_control": {"type": "ephemeral"}}
TIMINGS = {"cache_n": 90, "prompt_n": 10, "predicted_n": 7}


def read(dialect, tenant=b"", **body):
    request, reply = dialect.read(json.dumps(body).encode(), tenant)
    return next(request.tasks), reply


def chat_of(dialect, **body):
    return json.loads(read(dialect, **body)[0].body)


def text(words, **more):
    return {"type": "text", "text": words, **more}


def billing(number):
    return f"x-anthropic-billing-header: cc_version=2.1.{number}.a1f; cc_entrypoint=sdk-cli; cch={number}fa9c;"


def chunk(delta, finish=None):
    body = {"model": "tiny", "choices": [{"delta": delta, "finish_reason": finish}], "timings": TIMINGS}
    return b"data: " + json.dumps(body).encode() + b"\n\n"


def call(index, arguments, name=None):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return {"tool_calls": [{"index": index, "function": function} | ({"id": f"id{index}"} if name else {})]}


def answer(reply, deltas, finish):
    stream = b"".join(reply.feed(chunk(delta)) for delta in [{"role": "assistant", "content": None}, *deltas])
    return (stream + reply.feed(chunk({}, finish)) + reply.end()).decode()


RICH_REPLY = [
    *({"reasoning_content": piece} for piece in ("Let me ", "look.")),
    *({"content": piece} for piece in ("One ", "moment 🙂")),
    *(call(0, '{"z": ', "look"), call(0, '"1"}'), call(1, '{"input": "a\\nb"}', "patch")),
]
CONVERSATION = [
    {"role": "system", "content": "Be brief.\n\nBe kind."},
    {"role": "user", "content": [text("What is this?"), {"type": "image_url", "image_url": {"url": PICTURE}}]},
    {
        "role": "assistant",
        "content": "Looking.",
        "reasoning_content": "Hmm.",
        "tool_calls": [{"type": "function", "id": "1", "function": {"name": "look", "arguments": '{"z": "1"}'}}],
    },
    {"role": "tool", "content": "a cat", "tool_call_id": "1"},
    {"role": "system", "content": "Time is short."},
    {"role": "user", "content": "Go on."},
]
TOOLS = [{"type": "function", "function": {"name": "look", "description": "", "parameters": SCHEMA}}]


def test_a_messages_conversation_becomes_chat_with_everything_in_its_place():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    thought = {"type": "thinking", "thinking": "Hmm.", "signature": "x"}
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {"z": "1"}}
    chat = chat_of(
        MESSAGES,
        system=[text(billing(1)), text("Be brief."), text("Be kind.", **MARK)],
        tools=[{"name": "look", "input_schema": SCHEMA, **MARK}, {"type": "web_search_20250305", "name": "web_search"}],
        messages=[
            {"role": "user", "content": [text("What is this?"), image]},
            {"role": "assistant", "content": [thought, text("Looking."), use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [text("a cat")]}]},
            {"role": "system", "content": "Time is short."},
            {"role": "user", "content": [text("Go on.", **MARK)]},
        ],
        metadata={"user_id": "someone"},
        thinking={"type": "adaptive"},
        context_management={"edits": []},
    )
    assert chat == {"messages": CONVERSATION, "tools": TOOLS}
    assert list(chat["tools"][0]["function"]["parameters"]["properties"]) == ["z", "a"]


def test_a_responses_conversation_becomes_the_same_chat():
    question = [{"type": "input_text", "text": "What is this?"}, {"type": "input_image", "image_url": PICTURE}]
    chat = chat_of(
        RESPONSES,
        instructions=f"{billing(1)}\nBe brief.",
        tools=[{"type": "function", "name": "look", "parameters": SCHEMA, "strict": False}, {"type": "web_search"}],
        input=[
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
            {"role": "user", "content": question},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hmm."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": '{"z": "1"}'},
            {"type": "function_call_output", "call_id": "1", "output": "a cat"},
            {"role": "developer", "content": "Time is short."},
            {"role": "user", "content": "Go on."},
        ],
        include=["reasoning.encrypted_content"],
        prompt_cache_key="a session",
        store=False,
    )
    assert chat == {"messages": CONVERSATION, "tools": TOOLS}


@pytest.mark.parametrize(
    "content", [f"{billing(1)}\nBe brief.", f"{billing(2)}Be brief.", [text(billing(3)), text("Be brief.", **MARK)]]
)
def test_a_proxy_may_join_the_billing_line_to_the_prompt_in_any_way(content):
    quoted = {"role": "user", "content": billing(4)}
    system, user = chat_of(CHAT, messages=[{"role": "system", "content": content}, quoted])["messages"]
    assert system["content"] in ("Be brief.", [text("Be brief.")])
    assert user == quoted


def agent_turn(dialect, number, **more):
    """As agents send it: the billing line changes, and the marker moves to the newest message."""
    kind = "input_text" if dialect is RESPONSES else "text"
    said = [("user", "Hello"), ("assistant", "Hi"), ("user", "More")][: 2 * number - 1]
    messages = [{"role": role, "content": [text(words, type=kind)]} for role, words in said]
    messages[-1]["content"][0] |= MARK
    system = f"{billing(number)}\nBe brief."
    body = {
        MESSAGES: {"system": system, "messages": messages, "max_tokens": number},
        RESPONSES: {"instructions": system, "input": messages, "max_output_tokens": number},
        CHAT: {"messages": [{"role": "system", "content": system}, *messages]},
    }[dialect]
    return read(dialect, **body, **more)[0].transcript


@pytest.mark.parametrize("dialect", [MESSAGES, RESPONSES, CHAT], ids=["messages", "responses", "chat"])
def test_the_next_turn_is_recognised_without_rendering_but_only_in_its_own_scope(dialect):
    first = agent_turn(dialect, 1, tenant=b"a").turn
    assert agent_turn(dialect, 2, tenant=b"a", stream=True).follows(first)
    assert not agent_turn(dialect, 2, tenant=b"b").follows(first)
    assert not agent_turn(dialect, 2, tenant=b"a", cache_salt="x").follows(first)


def test_a_named_tool_is_the_only_one_offered_and_thinking_can_be_switched_off():
    tools = [{"name": name, "input_schema": SCHEMA} for name in ("other", "look")]
    choice = {"type": "tool", "name": "look"}
    chat = chat_of(MESSAGES, messages=HELLO, tools=tools, tool_choice=choice, thinking={"type": "disabled"})
    assert (chat["tools"], chat["tool_choice"]) == (TOOLS, "required")
    assert chat["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_call_that_was_cut_off_does_not_spoil_the_later_turns():
    cut_off = {"type": "function_call", "call_id": "1", "name": "look", "arguments": '{"z": "un'}
    assert chat_of(RESPONSES, input=[cut_off, *HELLO])["messages"][0]["tool_calls"][0]["function"]["arguments"] == "{}"


def blocks(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("dialect", "body", "cause"),
    [
        (MESSAGES, {"messages": [{"role": "robot", "content": ""}]}, r"messages\[0\].role"),
        (MESSAGES, {"messages": blocks({"type": "document", "source": {"type": "base64"}})}, "document blocks with"),
        (MESSAGES, {"messages": HELLO, "tool_choice": {"type": "tool", "name": "x"}}, "no tool is named 'x'"),
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}, "send the whole conversation"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference items"),
        (RESPONSES, {"input": blocks({"type": "input_file"})}, "not input_file"),
        (CHAT, {"messages": HELLO, "cache_salt": 5}, "cache_salt"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(dialect, body, cause):
    with pytest.raises(BadRequest, match=cause):
        read(dialect, **body)


def test_reasoning_text_and_calls_are_messages_blocks():
    _, reply = read(MESSAGES, messages=HELLO, stream=True)
    start, *middle, stop, _ = checked_events("/v1/messages", answer(reply, RICH_REPLY, "tool_calls"))
    assert (start.message.usage.input_tokens, start.message.usage.cache_read_input_tokens) == (10, 90)
    assert (stop.delta.stop_reason, stop.usage.output_tokens) == ("tool_use", 7)
    edges = [(event.type, event.index) for event in middle if event.type != "content_block_delta"]
    assert edges == [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]

    whole = Message.model_validate_json(whole_reply(MESSAGES, messages=HELLO))
    thought, said, first, second = whole.content
    assert (thought.thinking, said.text, first.input, second.id) == ("Let me look.", "One moment 🙂", {"z": "1"}, "id1")


def whole_reply(dialect, **body):
    _, reply = read(dialect, **body)
    for piece in (*map(chunk, RICH_REPLY), chunk({}, "tool_calls")):
        reply.feed(piece)
    return reply.end()


def test_reasoning_text_and_calls_are_responses_items_that_replay_as_they_were_generated():
    tools = [{"type": "function", "name": "look", "strict": False}, {"type": "custom", "name": "patch"}]
    _, reply = read(RESPONSES, input="Hi", tools=tools, stream=True)
    events = checked_events("/v1/responses", reply.heartbeat().decode() + answer(reply, RICH_REPLY, "tool_calls"))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    output = events[-1].response.output
    assert output == [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.type for item in output] == ["reasoning", "message", "function_call", "custom_tool_call"]
    assert output[3].input == "a\nb"

    [replayed] = chat_of(RESPONSES, input=[item.to_dict() for item in output])["messages"]
    assert (replayed["reasoning_content"], replayed["content"]) == ("Let me look.", "One moment 🙂")
    assert [json.loads(each["function"]["arguments"]) for each in replayed["tool_calls"]] == [
        {"z": "1"},
        {"input": "a\nb"},
    ]
    assert Response.model_validate_json(whole_reply(RESPONSES, input="Hi")).output_text == "One moment 🙂"


def test_a_tool_in_a_namespace_is_called_by_its_own_name_also_if_it_came_as_an_item():
    tools = [{"type": "namespace", "name": "team", "description": "", "tools": [{"type": "function", "name": "ask"}]}]
    item = {"type": "additional_tools", "role": "developer", "tools": tools}
    task, reply = read(RESPONSES, input=[item, *HELLO], stream=True)
    assert task.body == read(RESPONSES, input=HELLO, tools=tools, stream=True)[0].body
    name = json.loads(task.body)["tools"][0]["function"]["name"]
    [item] = checked_events("/v1/responses", answer(reply, [call(0, "{}", name)], "tool_calls"))[-1].response.output
    assert (item.namespace, item.name) == ("team", "ask")
    assert chat_of(RESPONSES, input=[item.to_dict()])["messages"][0]["tool_calls"][0]["function"]["name"] == name


@given(st.lists(st.text("ab世", min_size=1, max_size=4), max_size=8))
def test_a_stop_sequence_is_found_however_the_text_is_split(pieces):
    _, reply = read(MESSAGES, messages=HELLO, stop_sequences=["ab世"], stream=True)
    stream = b""
    with suppress(Enough):
        for piece in pieces:
            stream += reply.feed(chunk({"content": piece}))
    events = checked_events("/v1/messages", (stream + reply.end()).decode())
    before, stop, _ = "".join(pieces).partition("ab世")
    assert "".join(event.delta.text for event in events if event.type == "content_block_delta") == before
    assert events[-2].delta.stop_sequence == (stop or None)


def test_a_stream_that_breaks_off_ends_with_its_dialects_error():
    error = BadGateway("the worker failed")
    failed = checked_events("/v1/responses", read(RESPONSES, input="Hi", stream=True)[1].failure(error).decode())[-1]
    assert (failed.type, failed.response.error.message) == ("response.failed", "the worker failed")
    name, data = read(MESSAGES, messages=HELLO, stream=True)[1].failure(error).decode().split("\ndata: ")
    assert (name, json.loads(data)["error"]) == ("event: error", {"type": "api_error", "message": "the worker failed"})
