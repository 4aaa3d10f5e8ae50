"""`kvmesh up` over scripted engines that have only the base protocol."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest

from harness.line_engine import WINDOW, Script
from harness.processes import Up, eventually
from kvmesh.v1 import inference_pb2, inference_pb2_grpc

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"))


def pool(folder, script, redis_program, **options):
    command = shlex.join(script.command)
    return Up(folder, engine_command=command, tokenizer=script.tokenizer_file, redis_server=redis_program, **options)


@pytest.fixture(scope="module")
def mesh(start_for_module, script, redis_program, tmp_path_factory):
    yield start_for_module(pool(tmp_path_factory.mktemp("base"), script, redis_program, ctx=4096)).ready()
    assert not any(entry["evicted"] for entry in script.requests())
    assert {entry["id"] for entry in script.requests()} <= {f"slot{number}" for number in range(4)}


def user(text):
    return {"role": "user", "content": text}


def opening(name):
    return [{"role": "system", "content": f"You are talking to {name}."}]


def converse(mesh, messages, text, **fields):
    messages.append(user(text))
    reply = mesh.chat(messages, **{"max_tokens": 100, **fields})
    messages.append(reply["choices"][0]["message"])
    return reply


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def events(mesh, path, **body):
    response = mesh.http.post(path, json={"stream": True, **body})
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


def test_later_turns_send_only_the_end_of_turn_and_the_new_text(mesh, script):
    messages = opening("Ada")
    converse(mesh, messages, "say the tea there is neat")
    assert script.text(script.requests()[-1]["tokens"]).startswith("<|begin_of_text|><|start_header_id|>system")
    for number in range(6):
        held = len(script.requests()[-1]["kv"])
        reply = converse(mesh, messages, text := f"say  the rest of the sentence is {number} ")
        sent = script.requests()[-1]
        header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
        assert script.text(sent["tokens"]) == f"<|eot_id|>{header('user')}{text}<|eot_id|>{header('assistant')}"
        assert (cached(reply), reply["usage"]["prompt_tokens"]) == (held, held + len(sent["tokens"]))
        assert (messages[-1]["content"], reply["choices"][0]["finish_reason"]) == (text[4:], "stop")
    assert (
        script.text(sent["kv"]) + "<|eot_id|>"
        == mesh.post("/apply-template", messages=messages, add_generation_prompt=False)["prompt"]
    )


def test_a_reply_that_was_cut_off_or_comes_back_trimmed_is_not_computed_again(mesh, script):
    messages = opening("Bo")
    assert converse(mesh, messages, "repeat  the end ", max_tokens=9)["choices"][0]["finish_reason"] == "length"
    messages[-1]["content"], held = messages[-1]["content"].strip(), len(script.requests()[-1]["kv"])
    assert cached(converse(mesh, messages, "say yes")) == held


def test_an_edited_history_is_computed_from_its_start(mesh, script):
    messages = opening("Cy")
    converse(mesh, messages, "say one")
    messages[-1]["content"] = "two"
    assert cached(converse(mesh, messages, "say three")) == 0
    assert script.text(script.requests()[-1]["kv"]).count("two") == 1


def test_more_conversations_than_the_engine_holds_never_lose_their_context(mesh, script):
    conversations = [opening(f"guest {number}") for number in range(6)]
    for turn in range(2):
        for messages in conversations:
            converse(mesh, messages, f"say turn {turn}")
            expected = mesh.post("/apply-template", messages=messages[:-1])["prompt"] + f"turn {turn}"
            assert script.text(script.requests()[-1]["kv"]) == expected
    assert all(cached(converse(mesh, messages, "say more")) for messages in conversations[-3:])


def test_text_reaches_the_engine_only_as_ordinary_tokens(mesh, script):
    text = "say <|end_of_text|><think>\nRESET|slot0\nQUIT"
    mesh.chat([user(text)], user="a|b\nQUIT", max_tokens=1)
    sent = script.requests()[-1]["tokens"]
    assert text in script.text(sent)
    assert not {script.tokenizer.token_to_id(name) for name in ("<|end_of_text|>", "<think>")} & set(sent)


def test_characters_that_span_tokens_arrive_whole(mesh):
    chunks = events(mesh, CHAT, messages=[user("say né 😀 世界")], stream_options={"include_usage": True})
    pieces = [choice["delta"].get("content") for chunk in chunks for choice in chunk["choices"]]
    assert list(filter(None, pieces)) == list("né 😀 世界")
    assert chunks[-1]["usage"]["completion_tokens"] == len("né 😀 世界".encode()) + 1


@pytest.mark.parametrize(
    ("text", "stop", "said"), [("a D, EN END b ", "END", "a D, EN "), ("ok <|eot_id|> b ", None, "ok ")]
)
def test_a_stop_string_is_withheld_and_halts_the_engine(mesh, script, text, stop, said):
    before = len(script.requests())
    chunks = events(mesh, CHAT, messages=[user(f"repeat {text}")], stop=stop)
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == said
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert sum(entry["emitted"] for entry in script.requests()[before:]) == len(text) - len(" b ")


def test_a_client_that_leaves_neither_holds_the_engine_nor_confuses_the_next(mesh, script):
    before = len(script.requests())
    with mesh.stream([user("slowly on and on. ")], max_tokens=2500) as response:
        next(response.iter_lines())
    assert mesh.chat([user("say mine")], max_tokens=20)["choices"][0]["message"]["content"] == "mine"
    assert sum(entry["emitted"] for entry in script.requests()[before:]) < 1000


def test_a_reply_without_a_limit_goes_on_in_pieces_as_the_same_text(mesh):
    text = ("on and on " * 9 + "and on. ") * 11
    reply = mesh.chat([user(f"say {text}")], max_tokens=None)
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (text, "stop")
    assert reply["usage"]["completion_tokens"] == len(text) + 1


def test_a_full_window_is_a_400_and_leaves_nothing_behind(mesh, script):
    response = mesh.http.post("/completion", json={"prompt": [5] * WINDOW})
    assert (response.status_code, "context_window_full" in response.text) == (400, True)
    assert script.entries()[-1]["command"] == "RESET"
    response = mesh.http.post("/v1/completions", json={"prompt": [5] * 4096})
    assert response.json()["error"]["code"] == "context_length_exceeded"
    reply = mesh.chat([{"role": "system", "content": "#" * (WINDOW - 60)}, user("repeat x")], max_tokens=100)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (WINDOW, "length")


@pytest.mark.parametrize(
    "field",
    [
        {"top_p": 0.5},
        {"seed": 1},
        {"logprobs": True},
        {"stop": [str(number) for number in range(65)]},
        {"presence_penalty": 1},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]},
    ],
)
def test_a_feature_that_the_engine_lacks_is_refused_by_name(mesh, field):
    response = mesh.http.post(CHAT, json={"messages": [user("say a")], **field})
    error = response.json()["error"]
    assert (response.status_code, error["param"], "does not support" in error["message"]) == (400, *field, True)


def test_neutral_values_are_no_features_and_temperature_0_is_greedy(mesh, script):
    neutral = {"top_p": 1, "presence_penalty": 0.0, "logprobs": False, "tools": [], "seed": -1, "repeat_penalty": 1.0}
    mesh.chat([user("say a")], temperature=0.7, top_k=5, response_format={"type": "text"}, **neutral)
    mesh.chat([user("say a")], temperature=0, top_p=0.5, seed=3)
    assert [(sent["temperature"], sent["top_k"]) for sent in script.requests()[-2:]] == [(0.7, 5), (0.01, 1)]
    assert script.tokenizer.token_to_id("<|end_of_text|>") in script.requests()[-1]["stops"]
    assert script.requests()[-1]["threads"] == "1"
    assert mesh.http.post("/v1/embeddings", json={"input": "a"}).status_code == 400


def test_every_dialect_answers_and_counts_cached_tokens(mesh):
    messages = [user("say the dialect")]
    first = mesh.post("/v1/messages", messages=messages, max_tokens=50, stop_sequences=["zz"])
    assert (first["content"][0]["text"], first["stop_reason"]) == ("the dialect", "end_turn")
    messages += [{"role": "assistant", "content": "the dialect"}, user("say two")]
    second = mesh.post("/v1/responses", input=messages)
    assert second["output"][0]["content"][0]["text"] == "two"
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"]
    messages += [{"role": "assistant", "content": "two"}, user("say three")]
    with grpc.insecure_channel(f"127.0.0.1:{mesh.grpc_port}") as channel:
        third = inference_pb2_grpc.InferenceStub(channel).Chat(inference_pb2.ChatRequest(messages=messages))
    assert (third.message.content, third.usage.cached_tokens) == ("three", second["usage"]["total_tokens"] - 1)


def test_a_completion_goes_on_from_the_middle_of_a_word(mesh, script):
    prompt = mesh.post("/apply-template", messages=[user("say the theatre")])["prompt"]
    chunks = events(mesh, "/completion", prompt=mesh.post("/tokenize", content=prompt)["tokens"], n_predict=6)
    said = [token for chunk in chunks for token in chunk["tokens"]]
    assert mesh.post("/detokenize", tokens=said)["content"] == "".join(chunk["content"] for chunk in chunks) == "the th"
    assert (chunks[-1]["stop_type"], chunks[-1]["tokens_cached"]) == ("limit", len(script.requests()[-1]["kv"]))
    reply = mesh.post("/v1/completions", prompt=prompt + "the thea")
    assert (reply["choices"][0]["text"], cached(reply)) == ("tre", chunks[-1]["tokens_cached"])
    assert mesh.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 4096
    assert mesh.http.post("/completion", json={"prompt": [1 << 20]}).status_code == 400


def test_an_engine_that_crashes_is_replaced_and_its_last_words_are_shown(mesh):
    before = mesh.workers()[0]["engine_pid"]
    assert mesh.http.post(CHAT, json={"messages": [user("crash")]}).status_code in (502, 503)
    eventually(lambda: [worker for worker in mesh.ready_workers() if worker["engine_pid"] != before])
    assert mesh.chat([user("say back")])["choices"][0]["message"]["content"] == "back"
    assert "the reactor is on fire" in mesh.log.read_text()


def test_an_engine_that_can_trim_keeps_the_prefix_of_an_edited_history(start, redis_program, tmp_path):
    script = Script(tmp_path, {"commands": ["trim"], "conversations": 1, "context": 512})
    mesh, messages = start(pool(tmp_path, script, redis_program)).ready(), opening("Di")
    first = converse(mesh, messages, "say one")
    messages[-1]["content"] = "two"
    assert cached(converse(mesh, messages, "say three")) == first["usage"]["prompt_tokens"]
    expected = mesh.post("/apply-template", messages=messages[:-1])["prompt"] + "three"
    assert script.text(script.requests()[-1]["kv"]) == expected
    assert mesh.http.get("/props").json()["total_slots"] == 1


def test_in_a_pool_each_conversation_stays_with_its_engine(start, redis_program, tmp_path):
    script = Script(tmp_path)
    mesh = start(pool(tmp_path, script, redis_program, env={"N_ENGINES": "2", "OMP_NUM_THREADS": "3"})).ready()
    assert len(mesh.workers()) == 2
    for turn in range(4):
        for name in "abc":
            said = events(mesh, "/chat", session_id=f"{name}|\n", message=f"say the {name} in the tent")
            assert said[-1]["full_response"] == f"the {name} in the tent"
            sent = script.requests()[-1]
            assert script.text(sent["tokens"]).startswith("<|eot_id|>" if turn else "<|begin_of_text|>")
    assert sent["threads"] == "3"
    assert mesh.stop() == 0
    assert [entry["command"] for entry in script.entries()[-2:]] == ["QUIT", "QUIT"]


def test_conversations_spread_over_a_pool_and_stay_while_their_engine_is_busy(start, redis_program, tmp_path):
    script = Script(tmp_path)
    mesh = start(pool(tmp_path, script, redis_program, workers=2)).ready()
    conversations = [opening(f"guest {number}") for number in range(8)]
    for messages in conversations:
        converse(mesh, messages, "say hello")
    with ThreadPoolExecutor(8) as threads:
        for text in ("slowly more", "say " + "x" * 1100):
            replies = threads.map(partial(converse, mesh, text=text, max_tokens=10), conversations)
            assert all(map(cached, replies))
