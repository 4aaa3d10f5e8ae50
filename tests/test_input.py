"""The limits on requests, and requests as people really send them, on a router whose memory is capped."""

import gzip
import json
import re
import socket
import sys
import time
from compression import zstd
from contextlib import ExitStack

import anthropic
import grpc
import httpx
import openai
import psutil
import pytest

from harness.processes import Up, eventually
from kvmesh.v1 import inference_pb2 as api
from kvmesh.v1.inference_pb2_grpc import InferenceStub

MIB = 1 << 20
KEY = "9f2c41d07ab35e68"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 1},
    "/completion": {"prompt": "Hello", "n_predict": 1},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/v1/responses": {"input": HELLO, "max_output_tokens": 1},
    "/chat": {"message": "Hello", "max_new_tokens": 1},
    "/tokenize": {"content": "Hello"},
}
DEEP = "[" * 100_000 + "]" * 100_000
GROUPS = "(" * 100_000 + '"a"' + ")" * 100_000


@pytest.fixture(scope="module")
def mesh(start_for_module, small, tmp_path_factory):
    """Every path has a space and a ~ that no shell has read, and the keys were saved by Notepad."""
    home = tmp_path_factory.mktemp("my home")
    (home / "my files").mkdir()
    paths = {name: f"~/my files/{small[name].name}" for name in ("model", "llama_server", "redis_server")}
    for name in paths:
        (home / "my files" / small[name].name).symlink_to(small[name])
    (home / "my keys.txt").write_bytes(f"# ours\r\n{KEY}\tteam \r\n".encode("utf-8-sig"))
    env = {"HOME": str(home), "KVMESH_STAGING_SIZE": "1g"}
    mesh = Up(home, env=env, **small | paths, keys_file="~/my keys.txt", cache_size="1 GiB", admin_key=KEY)
    mesh.command.insert(-1, "--data-dir=~/my data")
    mesh.http.headers["Authorization"] = f"Bearer {KEY}"
    start_for_module(mesh).ready()
    assert (home / "my data" / "token").exists()
    [router] = (child for child in psutil.Process(mesh.popen.pid).children() if "router" in child.cmdline())
    if sys.platform == "linux":
        router.rlimit(psutil.RLIMIT_DATA, (router.memory_info().data + 512 * MIB,) * 2)
    engine = mesh.workers()[0]["engine_pid"]
    yield mesh
    assert mesh.workers()[0]["engine_pid"] == engine
    assert mesh.chat(HELLO)["choices"]


@pytest.fixture(scope="module")
def call(mesh):
    with grpc.insecure_channel(f"127.0.0.1:{mesh.grpc_port}") as channel:

        def call(method, data, **options):
            with pytest.raises(grpc.RpcError) as failed:
                channel.unary_unary(f"/kvmesh.v1.Inference/{method}")(data, metadata=[("x-api-key", KEY)], **options)
            return failed.value.code().name, failed.value.details()

        assert InferenceStub(channel).Tokenize(api.TokenizeRequest(text="a"), metadata=[("x-api-key", KEY)]).tokens
        yield call


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


def with_field(path, value):
    return json.dumps(BODIES[path])[:-1] + f', "more": {value}}}'


def begin(mesh, path, length):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(mesh.url).port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nx-api-key: {KEY}\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode())
    return connection


@pytest.mark.parametrize("path", BODIES)
def test_every_route_refuses_too_much_size_depth_and_values(mesh, path):
    with begin(mesh, path, 100 * MIB + 1) as connection:
        assert b" 413 " in connection.recv(100)
    too_deep = mesh.http.post(path, content=with_field(path, "[" * 128 + "]" * 128))
    assert refusal(too_deep) == (400, "the body is nested more than 128 levels deep")
    too_many = mesh.http.post(path, content=with_field(path, "[" + "0," * 2_000_000 + "0]"))
    assert refusal(too_many) == (413, "the body holds more than 2,000,000 values")
    assert mesh.http.post(path, content=with_field(path, "[" * 127 + "]" * 127)).status_code == 200


def test_a_body_is_measured_as_it_is_decompressed(mesh):
    bombs = {"gzip": gzip.compress(bytes(101 * MIB), 1), "zstd": zstd.compress(bytes(100 * MIB)) * 20}
    for encoding, bomb in bombs.items():
        response = mesh.http.post(CHAT, content=bomb, headers={"Content-Encoding": encoding})
        assert refusal(response) == (413, "the body is larger than 100 MiB")


def test_a_body_of_100_mib_is_read(mesh):
    body = b'{"session_id": "a"}'.ljust(100 * MIB)
    assert mesh.http.post("/chat/reset", content=body).status_code == 200


def test_large_bodies_share_one_room_that_leaves_small_ones_theirs(mesh, call):
    def large():
        return mesh.http.post("/chat/reset", content=b'{"session_id": "a"}'.ljust(5 * MIB))

    def refused_beside(uploads):
        uploads.close()
        for _ in range(3):
            uploads.enter_context(begin(mesh, CHAT, 100 * MIB)).sendall(bytes(84 * MIB))
        # If the router is still reading an upload, that one may be refused instead, and this is tried again.
        time.sleep(0.5)
        return large().headers.get("Retry-After")

    with ExitStack() as uploads:
        assert eventually(lambda: refused_beside(uploads)) == "1"
        assert "256 MiB" in refusal(large())[1]
        assert call("Tokenize", api.TokenizeRequest(text=" " * 5 * MIB).SerializeToString())[0] == "UNAVAILABLE"
        assert mesh.chat(HELLO)["choices"]
    eventually(lambda: large().is_success)


def called_with(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}, *HELLO]


def function(**schema):
    return {
        "type": "function",
        "name": "f",
        "input_schema": schema,
        "parameters": schema,
        "function": {"parameters": schema},
    }


EXCESSES = [
    *((path, {"messages": HELLO * 10_001}, "`messages`.*10000") for path in (CHAT, "/v1/messages", "/apply-template")),
    ("/v1/responses", {"input": HELLO * 10_001}, "`input`.*10000"),
    *(
        (path, fields, cause)
        for path in (CHAT, "/v1/messages", "/v1/responses")
        for fields, cause in (
            ({"tools": [function()] * 2_049}, "`tools`.*2048"),
            ({"tools": [function(pattern=f"^{GROUPS}$")]}, "a `pattern` in `tools` is nested"),
            ({"tools": [function(anyOf=[{"$ref": "#"}] * 2_049)]}, "2,048 uses of"),
        )
    ),
    ("/v1/completions", {"prompt": ["a"] * 2_049}, "2,048 prompts"),
    (CHAT, {"stop": ["a"] * 1_025}, "`stop`.*1024"),
    ("/v1/messages", {"stop_sequences": ["a"] * 1_025}, "`stop_sequences`.*1024"),
    ("/completion", {"grammar": "a ::= b\n" * 10_001}, "10,000 rules"),
    # Each of these ends a bare llama-server.
    *(
        (path, {"messages": called_with(f'{{"a": {DEEP}}}')}, "`arguments` is nested")
        for path in (CHAT, "/apply-template")
    ),
    *((path, {"grammar": f"root ::= {GROUPS}"}, "`grammar` is nested") for path in (CHAT, "/completion")),
    ("/completion", {"json_schema": {"type": "string", "pattern": f"^{GROUPS}$"}}, "`json_schema` is nested"),
]


@pytest.mark.parametrize(("path", "fields", "cause"), EXCESSES, ids=[f"{path} {cause}" for path, _, cause in EXCESSES])
def test_too_much_of_something_is_refused_by_name(mesh, path, fields, cause):
    status, message = refusal(mesh.http.post(path, json=BODIES.get(path, {}) | fields))
    assert status == 400
    assert re.search(cause, message)


def test_grpc_has_the_same_limits(call):
    def chat(**fields):
        return call("Chat", api.ChatRequest(**{"messages": HELLO, **fields}).SerializeToString())

    empty_messages = api.ChatRequest(messages=[{}]).SerializeToString() * 10_000_000
    deep_call = {"role": "assistant", "tool_calls": [{"arguments_json": "[" * 200 + "]" * 200}]}
    for (code, details), cause in (
        (chat(messages=HELLO * 10_001), "10000"),
        (chat(tools=[{"name": "f"}] * 2_049), "2048"),
        (chat(tools=[{"parameters_json": f'{{"a": {DEEP}}}'}]), "nested"),
        (chat(messages=[deep_call]), "nested"),
        (chat(messages=[{"role": "user", "content": "\0" * 17 * MIB}]), "100 MiB"),
        (call("Chat", empty_messages), "200,000 fields"),
        (call("Complete", api.CompleteRequest(tokens=[1] * 1_000).SerializeToString() * 20_000), "200,000 fields"),
        (call("Chat", b"\xff"), "not a request"),
    ):
        assert (code, cause in details) == ("INVALID_ARGUMENT", True), details
    assert call("Chat", bytes(101 * MIB), compression=grpc.Compression.Gzip)[0] == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize("path", BODIES)
def test_a_body_may_be_saved_on_windows_and_sent_by_curl_without_a_type(mesh, path):
    text = json.dumps(BODIES[path], indent=2).replace("\n", "\r\n")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for encoding in ("utf-8-sig", "utf-16"):
        assert mesh.http.post(path, content=text.encode(encoding), headers=form).status_code == 200


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_the_sdks_take_a_base_url_with_or_without_v1_and_a_slash(mesh, ending):
    options = {"base_url": mesh.url + ending, "api_key": KEY, "max_retries": 0}
    one, other = openai.OpenAI(**options), anthropic.Anthropic(**options)
    assert one.chat.completions.create(model="m", **BODIES[CHAT]).choices
    assert one.completions.create(model="m", **BODIES["/v1/completions"]).choices
    assert one.responses.create(model="m", **BODIES["/v1/responses"]).output
    assert other.messages.create(model="m", **BODIES["/v1/messages"]).content
    assert one.models.list().data[0].id == other.models.list().data[0].id


def test_doubled_and_final_slashes_reach_the_route_and_never_pass_its_key(mesh):
    for path in ("//v1//chat/completions", "/v1/chat/completions/", "/v1/v1/chat/completions?a=b"):
        assert mesh.http.post(mesh.url + path, json=BODIES[CHAT]).json()["choices"]
    assert mesh.http.get(f"{mesh.url}/v1/chat/history/?session_id=b").json()["session_id"] == "b"
    statuses = [httpx.get(mesh.url + path).status_code for path in ("//admin/workers", "/admin//workers/", "/health/")]
    assert statuses == [401, 401, 200]
    assert [mesh.http.get(path).status_code for path in ("/v1/admin/workers", "/v1/metrics")] == [404, 404]
