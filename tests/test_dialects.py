"""Messages, Responses and llama-server's own routes, through the official SDKs and a real engine."""

import gzip
import itertools
import json
from compression import zstd
from concurrent.futures import ThreadPoolExecutor

import anthropic
import gguf
import openai
import pytest

from harness.conversations import events, reused, text, user
from harness.processes import BareEngine, Up, eventually, send_and_hold
from sdk_types import checked_events
from tiny_models import tiny_model

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
NO_ARGUMENTS = {"type": "object", "properties": {}}
# A random model would not begin a call by itself; once in one, the grammar leads it.
BEGUN_CALL = {"role": "assistant", "content": "<tool_call>\n"}
# Nor would it end its turn.
END_OF_TURN = gguf.GGUFReader(tiny_model()).fields["tokenizer.ggml.eos_token_id"].contents()
ONE_CALL = {"temperature": 0, "logit_bias": [[END_OF_TURN, 1000]]}
# The tiny models have no tokens for filling in, so others stand in.
INFILL = ",".join(f"tokenizer.ggml.fim_{name}_token_id=int:{n}" for n, name in enumerate(("pre", "suf", "mid"), 1))
STRICT_TEMPLATE = """{%- for message in messages %}
{%- if not loop.first and message.role in ("system", messages[loop.index0 - 1].role) %}
{{- raise_exception("Roles must alternate") }}
{%- endif %}
{{- "<|im_start|>" + message.role + " " + message.content + "<|im_end|>" }}
{%- endfor %}<|im_start|>assistant"""
_billing_numbers = itertools.count(10_000)


@pytest.fixture(scope="module")
def mesh(start_for_module, small, tmp_path_factory):
    options = small | {"ctx": 32768}
    return start_for_module(Up(tmp_path_factory.mktemp("dialects"), "--override-kv", INFILL, **options)).ready()


def anthropic_client(mesh):
    return anthropic.Anthropic(base_url=mesh.url, api_key="unused", max_retries=0)


def openai_client(mesh):
    return openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="unused", max_retries=0)


def body_for(path, messages, limit=4, **more):
    if path == RESPONSES:
        return {"input": messages, "max_output_tokens": limit, "temperature": 0, **more}
    return {"messages": messages, "max_tokens": limit, "temperature": 0, **more}


def agent_prompt(seed):
    return f"x-anthropic-billing-header: cc_version=2.1.0; cch={next(_billing_numbers)};\n{text(seed, 150)}"


def messages_turn(client, history, stream):
    """Has the model call a tool, appends the call and its result, and returns the prompt and cached tokens."""
    request = {
        "model": "any",
        "max_tokens": 80,
        "system": agent_prompt("messages"),
        "messages": [*history, BEGUN_CALL],
        "tools": [{"name": "ping", "input_schema": NO_ARGUMENTS}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "extra_body": ONE_CALL,
    }
    if stream:
        with client.messages.stream(**request) as streaming:
            reply = streaming.get_final_message()
    else:
        reply = client.messages.create(**request)
    [call] = reply.content
    assert (call.name, call.input, reply.stop_reason) == ("ping", {}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "pong"}
    history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens, reply.usage.cache_read_input_tokens


def responses_turn(client, history, stream):
    request = {
        "model": "any",
        "max_output_tokens": 80,
        "instructions": agent_prompt("responses"),
        "input": [*history, BEGUN_CALL],
        "tools": [{"type": "function", "name": "ping", "parameters": NO_ARGUMENTS}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "extra_body": ONE_CALL,
    }
    if stream:
        with client.responses.stream(**request) as streaming:
            reply = streaming.get_final_response()
    else:
        reply = client.responses.create(**request)
    [call] = reply.output
    assert (call.name, json.loads(call.arguments), reply.status) == ("ping", {}, "completed")
    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "pong"}]
    return reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


def chat_turn(client, history, _stream):
    reply = client.chat.completions.create(
        model="any",
        max_tokens=80,
        messages=[{"role": "system", "content": agent_prompt("chat")}, *history, BEGUN_CALL],
        tools=[{"type": "function", "function": {"name": "ping", "parameters": NO_ARGUMENTS}}],
        tool_choice="required",
        parallel_tool_calls=False,
        extra_body=ONE_CALL,
    )
    [call] = reply.choices[0].message.tool_calls
    history += [reply.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "pong"}]
    return reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


def test_a_tool_conversation_in_each_dialect_reuses_every_turn_also_after_a_restart(mesh):
    claude, gpt = anthropic_client(mesh), openai_client(mesh)
    clients = {messages_turn: claude, responses_turn: gpt, chat_turn: gpt}
    histories, prompts = {turn: [user(turn.__name__)] for turn in clients}, dict.fromkeys(clients, 0)
    for restart in (False, True):
        if restart:
            mesh.restart()
        for (turn, client), stream in itertools.product(clients.items(), (restart, not restart)):
            prompt, cached = turn(client, histories[turn], stream)
            assert prompt > cached >= prompts[turn]
            prompts[turn] = prompt
            histories[turn].append({"role": "system", "content": "Time is short."})


def said(path, reply):
    return reply["content"][0]["text"] if path == MESSAGES else reply["output"][0]["content"][0]["text"]


def streamed(mesh, path, body):
    found = checked_events(path, mesh.http.post(path, json=body | {"stream": True}).text)
    if path == MESSAGES:
        return "".join(event.delta.text for event in found if event.type == "content_block_delta"), found
    return "".join(event.delta for event in found if event.type == "response.output_text.delta"), found


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_a_reply_is_the_bare_engines_streamed_or_whole_and_says_that_it_was_cut_off(mesh, bare, path):
    messages = [user(path), {"role": "assistant", "content": "Yes"}, {"role": "system", "content": "Hurry"}, user(2)]
    direct, whole = bare.chat(messages), mesh.post(path, **body_for(path, messages))
    words, found = streamed(mesh, path, body_for(path, messages))
    assert said(path, whole) == words == direct["choices"][0]["message"]["content"]
    tokens = direct["usage"]["prompt_tokens"]
    if path == MESSAGES:
        assert anthropic.types.Message.model_validate(whole).stop_reason == found[-2].delta.stop_reason == "max_tokens"
        assert (found[0].message.usage.cache_read_input_tokens, found[0].message.usage.input_tokens) == (tokens - 1, 1)
    else:
        assert openai.types.responses.Response.model_validate(whole).incomplete_details.reason == "max_output_tokens"
        assert (found[-1].type, found[-1].response.usage.input_tokens) == ("response.incomplete", tokens)


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_text_that_is_generated_byte_by_byte_arrives_whole(mesh, path):
    wanted = {"format": {"type": "json_schema", "name": "greeting", "schema": {"const": "héllo 世界 🙂"}}}
    body = body_for(path, HELLO, 100, **{"output_config" if path == MESSAGES else "text": wanted})
    assert '"héllo 世界 🙂"' in streamed(mesh, path, body)[0] == said(path, mesh.post(path, **body))


def test_a_reply_that_the_client_began_is_continued_and_not_repeated(mesh):
    body = body_for(MESSAGES, [*HELLO, {"role": "assistant", "content": "1234"}])
    assert "1234" not in said(MESSAGES, mesh.post(MESSAGES, **body)) == streamed(mesh, MESSAGES, body)[0]


def test_an_agents_later_system_messages_stay_in_place_under_a_template_that_refuses_them(up, tmp_path):
    (template := tmp_path / "strict.jinja").write_text(STRICT_TEMPLATE)
    mesh = up("--chat-template-file", template)
    # Claude Code ends its very first request with a system message.
    messages = [user("strict", 100), {"role": "system", "content": [{"type": "text", "text": "# Environment"}]}]
    first = mesh.post(MESSAGES, **body_for(MESSAGES, messages, system="Be brief."))
    counted = mesh.post(f"{MESSAGES}/count_tokens", messages=messages, system="Be brief.")
    messages += [{"role": "assistant", "content": first["content"]}, {"role": "system", "content": "Hurry"}, user(2)]
    second = mesh.post(MESSAGES, **body_for(MESSAGES, messages, system="Be brief."))
    assert second["usage"]["cache_read_input_tokens"] >= first["usage"]["input_tokens"] == counted["input_tokens"]


def test_a_stop_sequence_ends_the_reply_and_is_named(mesh):
    words = said(MESSAGES, mesh.post(MESSAGES, **body_for(MESSAGES, [user("stop")], 16)))
    body = body_for(MESSAGES, [user("stop")], 30_000, stop_sequences=["never", stop := words[10:15]])
    whole = mesh.post(MESSAGES, **body)
    assert (whole["stop_reason"], whole["stop_sequence"]) == ("stop_sequence", stop)
    assert said(MESSAGES, whole) == streamed(mesh, MESSAGES, body)[0] == words.partition(stop)[0]
    assert whole["usage"]["output_tokens"] > 0
    eventually(lambda: mesh.busy_slots() == 0)


def test_tokens_are_counted_and_models_listed_in_each_dialect(mesh, bare, model):
    claude, gpt = anthropic_client(mesh), openai_client(mesh)
    messages = [user("count")]
    assert claude.messages.count_tokens(model="any", messages=messages).input_tokens == len(bare.tokens(messages))
    assert gpt.responses.input_tokens.count(input=messages).input_tokens == len(bare.tokens(messages))
    assert [anthropic.types.ModelInfo.model_validate(each.to_dict()).id for each in claude.models.list()] == [
        model.stem
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_a_400_in_the_words_on_which_agents_compact(mesh, stream):
    claude, gpt = anthropic_client(mesh), openai_client(mesh)
    request, messages = {"model": "any", "stream": stream}, [user("long", 14_000)]
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 32767 maximum") as refusal:
        claude.messages.create(messages=messages, max_tokens=1, **request)
    assert anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type == "invalid_request_error"
    with pytest.raises(openai.BadRequestError, match="Your input exceeds the context window") as responses:
        gpt.responses.create(input=messages, **request)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 32768 tokens") as chat:
        gpt.chat.completions.create(messages=messages, **request)
    assert responses.value.code == chat.value.code == "context_length_exceeded"


def test_an_image_reaches_the_engine_which_says_that_this_model_cannot_see(mesh):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    error = mesh.http.post(MESSAGES, json={"messages": [{"role": "user", "content": [image]}]}).json()
    assert "image input is not supported" in anthropic.types.ErrorResponse.model_validate(error).error.message


def test_a_waiting_stream_gets_its_dialects_heartbeat_and_then_its_reply(mesh):
    heartbeats = {CHAT: ": keep-alive\n\n", MESSAGES: "event: ping\n", RESPONSES: "event: response.created\n"}

    def open_stream(path):
        request = mesh.http.build_request("POST", path, json=body_for(path, HELLO, stream=True))
        return mesh.http.send(request, stream=True)

    with send_and_hold(mesh, messages=[user(1)]), send_and_hold(mesh, messages=[user(2)]), ThreadPoolExecutor() as pool:
        eventually(lambda: mesh.busy_slots() == 2)
        responses = dict(zip(heartbeats, pool.map(open_stream, heartbeats), strict=True))
        assert mesh.workers()[0]["queued"] == 3
    streams = {path: response.read().decode() for path, response in responses.items()}
    assert all(streams[path].startswith(heartbeat) for path, heartbeat in heartbeats.items())
    assert streams[CHAT].endswith("data: [DONE]\n\n")
    assert checked_events(MESSAGES, streams[MESSAGES])[-1].type == "message_stop"
    assert checked_events(RESPONSES, streams[RESPONSES])[-1].type == "response.incomplete"


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
def test_a_body_may_be_compressed(mesh, encoding, compress):
    body, headers = json.dumps(body_for(RESPONSES, HELLO)).encode(), {"Content-Encoding": encoding}
    assert mesh.http.post(RESPONSES, content=compress(body), headers=headers).json()["output"]
    broken = mesh.http.post(RESPONSES, content=body, headers=headers)
    assert (broken.status_code, encoding in broken.text) == (400, True)


def test_native_completion_is_the_engines_and_is_cached(mesh, bare):
    request = {"prompt": text("native", 100), "n_predict": 4, "temperature": 0, "id_slot": 7}
    whole = mesh.post("/completion", **request)
    assert whole["content"] == bare.post("/completion", **request)["content"]
    with mesh.http.stream("POST", "/completion", json=request | {"stream": True}) as response:
        pieces = list(events(response))
    assert "".join(piece["content"] for piece in pieces) == whole["content"]
    assert (pieces[-1]["stop"], reused(pieces[-1])) == (True, whole["tokens_evaluated"] - 1)
    several = mesh.post("/completion", **request | {"prompt": ["Hello", request["prompt"]]})
    assert ([each["index"] for each in several], several[1]["content"]) == ([0, 1], whole["content"])


def test_infill_reuses_its_slot_only_within_its_scope(mesh):
    request = {"input_prefix": text("infill", 100), "input_suffix": "end", "n_predict": 2}
    assert [reused(mesh.post("/infill", **request, cache_salt=salt)) > 0 for salt in "aab"] == [False, True, False]


def test_queries_get_the_engines_answers(mesh, bare):
    queries = {
        "/tokenize": {"content": "héllo"},
        "/detokenize": {"tokens": [300]},
        "/apply-template": {"messages": HELLO},
    }
    for path, body in queries.items():
        assert mesh.post(path, **body) == bare.post(path, **body)


def test_props_name_no_path_and_nothing_changes_the_engine(mesh, model):
    props = mesh.http.get("/props")
    assert (props.json()["default_generation_settings"]["n_ctx"], props.json()["model_path"]) == (32768, model.name)
    assert str(model.parent) not in props.text
    refused = [mesh.http.post(path, json={}) for path in ("/props", "/slots/0?action=save", "/lora-adapters")]
    assert [response.status_code for response in (*refused, mesh.http.get("/slots"))] == [405, 404, 404, 404]


@pytest.mark.parametrize(
    ("flags", "paths", "body"),
    [
        (("--embeddings", "--pooling", "mean"), ("/v1/embeddings", "/embeddings"), {"input": "the river"}),
        (("--reranking",), ("/v1/rerank",), {"query": "river", "documents": ["the river"]}),
    ],
    ids=["embeddings", "rerank"],
)
def test_an_engine_for_vectors_gives_the_bare_engines_numbers(up, start, engine, model, tmp_path, flags, paths, body):
    def numbers(server, path):
        found = []
        json.loads(server.http.post(path, json=body).raise_for_status().text, parse_float=found.append)
        return list(map(float, found))

    direct, ours = start(BareEngine(engine, model, tmp_path, *flags)), up(*flags)
    for path in paths:
        assert numbers(ours, path) == pytest.approx(numbers(direct.ready(), path), abs=0.01) != []
