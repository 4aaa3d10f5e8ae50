"""The OpenAI routes, as clients use and misuse them."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from harness.conversations import computed, events, reused, text, user
from harness.processes import Up, eventually, send_and_hold

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "ping", "parameters": {"type": "object", "properties": {}}}}


@pytest.fixture(scope="module")
def mesh(start_for_module, small, tmp_path_factory):
    return start_for_module(
        Up(
            tmp_path_factory.mktemp("api"),
            **small | {"ctx": 65536, "queue_limit": 2, "allowed_host": "LLM.example.org"},
        )
    ).ready()


@pytest.fixture(scope="module")
def client(mesh):
    return openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def faulty(start_for_module, small, engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    script = folder / "engine"
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).parent}/harness/faulty_engine.py" "$@"\n')
    script.chmod(0o755)
    env = {"REAL_ENGINE": str(engine), "RECORD": str(folder / "record")}
    mesh = start_for_module(Up(folder, env=env, **small | {"llama_server": script})).ready()
    mesh.record = folder / "record"
    return mesh


def test_chat_is_the_same_streamed_whole_and_from_the_bare_engine(client, bare):
    request = {"model": "any name", "messages": [user("same")], "max_tokens": 6, "temperature": 0}
    whole = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    direct = bare.post(CHAT, **request)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert whole.choices[0].message.content == streamed
    assert whole.to_dict()["choices"] == direct["choices"]
    assert whole.to_dict().keys() == direct.keys()
    assert whole.usage.total_tokens == chunks[-1].usage.total_tokens == direct["usage"]["total_tokens"]


def test_completions_take_text_or_tokens(client, bare):
    prompt = text("completion", 30)
    tokens = bare.post("/tokenize", content=prompt, add_special=True)["tokens"]
    options = {"model": "m", "max_tokens": 6, "temperature": 0}
    expected = bare.post("/v1/completions", prompt=prompt, **options)["choices"]
    assert client.completions.create(prompt=prompt, **options).to_dict()["choices"] == expected
    chunks = list(client.completions.create(prompt=tokens, stream=True, **options))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]["text"]
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == len(tokens) - 1


def test_a_streamed_long_prompt_counts_its_tokens_as_computed(mesh):
    with mesh.stream([user("steps", 500)], max_tokens=2, stream_options={"include_usage": True}) as response:
        *_, last, done = events(response)
    assert done == "[DONE]"
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == reused(last) < 20
    assert reused(last) + computed(last) == last["usage"]["prompt_tokens"] > 1400


def test_models_lists_the_served_model(client, model):
    assert [entry.id for entry in client.models.list()] == [model.stem]


def test_a_json_schema_is_followed(mesh):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    reply = mesh.chat(HELLO, max_tokens=200, response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    assert '"ok"' in reply["choices"][0]["message"]["content"]


def test_tools_parts_and_null_content_render_as_on_the_bare_engine(mesh, bare):
    call = {"id": "1", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "héllo 世界 🙂"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "pong"},
    ]
    ours, theirs = (server.chat(messages, tools=[TOOL]) for server in (mesh, bare))
    assert (ours["choices"], ours["usage"]["prompt_tokens"]) == (theirs["choices"], theirs["usage"]["prompt_tokens"])


def test_a_tool_call_comes_back_as_the_bare_engine_gives_it(mesh, bare):
    # A random model would not begin a call by itself; once in one, the grammar leads it.
    messages = [*HELLO, {"role": "assistant", "content": "<tool_call>\n"}]
    ours, theirs = (
        server.chat(messages, tools=[TOOL], tool_choice="required", max_tokens=80) for server in (mesh, bare)
    )
    for reply in (ours, theirs):
        assert all(call.pop("id") for call in reply["choices"][0]["message"]["tool_calls"])
    assert ours["choices"] == theirs["choices"]


def test_unknown_fields_reach_the_engine_unchanged_and_slot_fields_do_not(faulty):
    odd = '{"z": 1.10, "a": [123456789012345678901234567890, null, "\\u00e9"]}'
    forbidden = '"id_slot": 7, "n_cache_reuse": 4'
    body = f'{{"messages": {json.dumps(HELLO)}, "max_tokens": 1, "future": {odd}, {forbidden}}}'
    assert faulty.http.post(CHAT, content=body).status_code == 200
    received = faulty.record.read_text().splitlines()[-1]
    assert odd in received
    assert json.loads(received)["id_slot"] in (0, 1)
    assert "n_cache_reuse" not in received


@pytest.mark.parametrize("stream", [False, True])
def test_engine_errors_keep_their_status_and_other_replies_are_a_502(faulty, stream):
    def answer(status, body, kind):
        fault = {"status": status, "body": body, "type": kind}
        return faulty.http.post(CHAT, json={"messages": HELLO, "stream": stream, "fault": fault})

    kept = answer(418, '{"error":  {"message": "tea"}}', "application/json")
    assert (kept.status_code, kept.text) == (418, '{"error":  {"message": "tea"}}')
    for status in (200, 500):
        broken = answer(status, "<html>oops</html>", "text/html")
        assert (broken.status_code, broken.json()["error"]["type"]) == (502, "server_error")
    assert faulty.chat(HELLO)["choices"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_gets_the_engines_own_error(mesh, stream):
    response = mesh.http.post("/v1/completions", json={"prompt": [5] * 70_000, "stream": stream})
    assert (response.status_code, response.json()["error"]["type"]) == (400, "exceed_context_size_error")


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": "hi"}, "messages"),
        (CHAT, {"messages": [{"content": "hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (CHAT, {"messages": HELLO, "n": 0}, "n"),
        (CHAT, {"messages": HELLO, "max_tokens": "many"}, "max_tokens"),
        (CHAT, {"messages": HELLO, "stream": "yes"}, "stream"),
        (CHAT, {"messages": HELLO, "tools": {}}, "tools"),
        ("/v1/completions", {}, "prompt"),
        ("/v1/completions", {"prompt": []}, "prompt"),
        ("/v1/completions", {"prompt": [1, 2**40]}, "prompt"),
    ],
)
def test_a_bad_request_names_its_field(mesh, path, body, param):
    response = mesh.http.post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"messages": "\xff"}', b'{"a":' + b"[" * 100_000], ids=range(5))
def test_a_body_that_is_no_json_object_is_a_400(mesh, body):
    response = mesh.http.post(CHAT, content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_byte_order_mark_and_no_content_type_are_fine(mesh):
    body = json.dumps({"messages": HELLO, "max_tokens": 1}).encode("utf-8-sig")
    assert mesh.http.post(CHAT, content=body).status_code == 200


def test_unknown_routes_and_methods_get_json_errors(mesh):
    assert mesh.http.post("/slots/0?action=erase").json()["error"]["code"] == 404
    assert mesh.http.get(CHAT).json()["error"]["code"] == 405


@pytest.mark.parametrize("headers", [{"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}])
def test_a_web_page_cannot_use_the_keyless_server(mesh, headers):
    assert mesh.http.post(CHAT, json={"messages": HELLO}, headers=headers).status_code == 403


@pytest.mark.parametrize(
    "host", ["[::1]:8081", "192.168.1.7", "router:8081", "host.docker.internal", "llm.example.org"]
)
def test_addresses_private_names_and_allowed_names_are_answered(mesh, host):
    assert mesh.http.get("/v1/models", headers={"Host": host, "Origin": "app://editor"}).status_code == 200


def test_several_choices_compute_their_prompt_once_and_harm_no_other_slot(mesh, client):
    chat = [user("long chat", 300)]
    first = mesh.chat(chat)
    request = {"model": "m", "messages": [user("choices", 50)], "n": 5, "max_tokens": 8, "seed": 1}
    whole = client.chat.completions.create(**request)
    assert [choice.index for choice in whole.choices] == list(range(5))
    assert len({choice.message.content for choice in whole.choices}) == 5
    assert (whole.usage.completion_tokens, whole.usage.total_tokens - whole.usage.prompt_tokens) == (40, 40)

    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert len({chunk.id for chunk in chunks}) == 1
    assert [chunk.choices[0].index for chunk in chunks if chunk.choices[0].finish_reason] == list(range(5))
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    second = mesh.chat([*chat, first["choices"][0]["message"], user("on")])
    assert reused(second) >= first["usage"]["prompt_tokens"]


def test_several_prompts_get_a_choice_each(client):
    prompts, options = [text(1, 5), text(2, 9)], {"model": "m", "max_tokens": 3, "temperature": 0}
    together = client.completions.create(prompt=prompts, **options)
    alone = [client.completions.create(prompt=prompt, **options) for prompt in prompts]
    assert [choice.text for choice in together.choices] == [reply.choices[0].text for reply in alone]
    assert together.usage.total_tokens == sum(reply.usage.total_tokens for reply in alone)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [5, 20_000], ids=["generating", "computing the prompt"])
def test_a_disconnect_frees_the_slot_also_beside_a_live_stream(mesh, stream, words):
    # Left alone, either request would run for many minutes.
    with send_and_hold(mesh, messages=[user("beside")], stream=True):
        with send_and_hold(mesh, messages=[user((stream, words), words)], stream=stream):
            eventually(lambda: mesh.busy_slots() == 2)
        eventually(lambda: mesh.busy_slots() == 1, 30)
        assert mesh.chat(HELLO)["choices"]
    eventually(lambda: mesh.busy_slots() == 0, 30)
    engine = psutil.Process(mesh.workers()[0]["engine_pid"])
    assert engine.cpu_percent(0.3) < 50


def test_the_queue_is_bounded_and_a_disconnect_leaves_it(mesh):
    def queued():
        return mesh.workers()[0]["queued"]

    with ThreadPoolExecutor() as pool:
        with send_and_hold(mesh, messages=[user(1)]), send_and_hold(mesh, messages=[user(2)]):
            eventually(lambda: mesh.busy_slots() == 2)
            with send_and_hold(mesh, messages=[user(3)]):
                waiting = pool.submit(mesh.chat, HELLO)
                eventually(lambda: queued() == 2)
                refused = mesh.http.post(CHAT, json={"messages": HELLO})
                assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            eventually(lambda: queued() == 1)
        assert waiting.result()["choices"]


def test_one_request_id_is_in_the_logs_of_all_three_services_and_no_prompt_is(mesh):
    response = mesh.http.post(CHAT, json={"messages": [{"role": "user", "content": "swordfish"}], "max_tokens": 1})
    request_id = response.headers["x-request-id"]

    def services():
        return {record["service"] for record in mesh.records() if record.get("request_id") == request_id}

    eventually(lambda: services() == {"router", "indexer", "worker"})
    assert "swordfish" not in mesh.log.read_text()
