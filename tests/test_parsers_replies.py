"""Properties of what reads the engine's replies: its event stream, and the dialects that word it anew."""

import asyncio
import json
from contextlib import suppress
from itertools import groupby, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvmesh.errors import BadGateway, EngineRefusal
from kvmesh_router.dialects.messages import MESSAGES
from kvmesh_router.dialects.responses import RESPONSES
from kvmesh_worker.engine import EngineDown
from kvmesh_worker.llama import replies

texts = st.lists(
    st.sampled_from(["a", "世", "\n\n", "data: ", '"stop":true', "[DONE]", "\\"]), min_size=1, max_size=3
).map("".join)
cuts = st.lists(st.integers(0, 300), max_size=6).map(sorted)


def framed(*events):
    return b"".join(b"data: %s\n\n" % json.dumps(event, ensure_ascii=False).encode() for event in events)


def received(stream, cuts=()):
    async def pieces():
        for start, end in pairwise([0, *cuts, None]):
            yield stream[start:end]

    async def gather():
        return [json.loads(event) async for event in replies.events(pieces())]

    return asyncio.run(gather())


@given(st.lists(texts, max_size=4), cuts, st.data())
def test_a_stream_gives_its_events_however_it_is_cut_and_never_ends_quietly_before_its_end(said, cuts, data):
    events = [{"content": text} for text in said]
    stream = b": ping\n\n" + framed(*events) + b"data: [DONE]\n\n"
    assert received(stream, cuts) == events
    with pytest.raises(EngineDown):
        received(stream[: data.draw(st.integers(0, len(stream) - 1))], cuts)


@pytest.mark.parametrize(
    ("error", "status"), [({"code": 400}, 400), ("text", 500), (None, 500), ({"code": "busy"}, 500), ({"code": 0}, 500)]
)
def test_an_error_of_any_shape_ends_a_stream_with_an_errors_status(error, status):
    with pytest.raises(EngineRefusal) as refused:
        received(framed({"content": "a"}, {"error": error}))
    assert refused.value.status == status


def chunks_of(pieces):
    """Each run of call pieces is one call."""
    deltas = [{"role": "assistant", "content": None}]
    for index, (kind, run) in enumerate(groupby(pieces, lambda piece: piece[0])):
        if kind == "call":
            deltas.append({"tool_calls": [{"index": index, "id": str(index), "function": {"name": "f"}}]})
        for _, text in run:
            call = {"index": index, "function": {"arguments": text}}
            deltas += [{"tool_calls": [call]} if kind == "call" else {kind: text}, {}]
    return [{"choices": [{"delta": delta, "finish_reason": None}]} for delta in deltas]


def runs_of(pieces):
    return ["".join(text for _, text in run) for _, run in groupby(pieces, lambda piece: piece[0])]


def worded(dialect, pieces, **request):
    _, reply = dialect.read(json.dumps({**request, "stream": True}).encode(), b"")
    stream = b"".join(reply.feed(framed(chunk)) for chunk in chunks_of(pieces)) + reply.end()
    return [json.loads(event.partition(b"\ndata: ")[2]) for event in stream.split(b"\n\n")[:-1]]


pieces = st.lists(st.tuples(st.sampled_from(["reasoning_content", "content", "call"]), texts), max_size=6)


@given(pieces)
def test_messages_blocks_keep_the_order_of_the_reply_also_while_text_is_held_back(pieces):
    start, *events, _, _ = worded(MESSAGES, pieces, messages=[{"role": "user", "content": "Hi"}], stop_sequences=["a!"])
    said = []
    for _, block in groupby(events, lambda event: event["index"]):
        first, *deltas, last = block
        assert (first["type"], last["type"]) == ("content_block_start", "content_block_stop")
        names = ("text", "thinking", "partial_json")
        said.append("".join(event["delta"].get(name, "") for event in deltas for name in names))
    assert (start["type"], said) == ("message_start", runs_of(pieces))


@given(pieces)
def test_responses_items_are_the_sum_of_their_deltas(pieces):
    _, _, *events, last = worded(RESPONSES, pieces, input="Hi")
    items = groupby(events, lambda event: event["output_index"])
    streamed = ["".join(event.get("delta", "") for event in item) for _, item in items]
    whole = [item.get("arguments") or item["content"][0]["text"] for item in last["response"]["output"]]
    assert streamed == whole == runs_of(pieces)


@given(pieces)
def test_a_joined_stream_holds_all_that_was_said(pieces):
    message = replies.join_stream(chunks_of(pieces), chat=True)["choices"][0]["message"]
    message["call"] = "".join(call["function"]["arguments"] for call in message.get("tool_calls", ()))
    for name in ("reasoning_content", "content", "call"):
        assert message.get(name, "") == "".join(text for kind, text in pieces if kind == name)


def test_a_damaged_event_is_a_bad_gateway_or_still_an_event():
    whole = framed(*chunks_of([("content", "世"), ("call", "{}")]))
    for damaged in (whole[:at] + byte + whole[at + 1 :] for at in range(len(whole)) for byte in (b"", b"\xff", b"0")):
        _, reply = RESPONSES.read(b'{"input": "Hi"}', b"")
        with suppress(BadGateway):
            reply.feed(damaged)
            assert json.loads(reply.end())["status"] == "completed"
