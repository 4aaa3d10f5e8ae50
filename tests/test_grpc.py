"""The public gRPC API, its Python clients and the examples."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from harness.conversations import reused, system, text, user
from harness.processes import Up, eventually
from kvmesh.client import AsyncClient, Client
from kvmesh.v1 import inference_pb2 as api
from kvmesh_cli.provision import programs

KEY = "the-key"
SHORT = {"max_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def mesh(start_for_module, small, tmp_path_factory):
    options = small | {"ctx": 65536, "api_key": KEY, "admin_key": KEY}
    mesh = start_for_module(Up(tmp_path_factory.mktemp("grpc"), **options)).ready()
    mesh.http.headers["x-api-key"] = KEY
    mesh.address = f"127.0.0.1:{mesh.grpc_port}"
    return mesh


@pytest.fixture
def client(mesh):
    with Client(mesh.address, api_key=KEY) as client:
        yield client


def test_chat_is_the_bare_engines_streamed_or_whole(client, bare):
    messages = [user("grpc")]
    direct, whole = bare.chat(messages), client.chat(messages=messages, sampling=SHORT)
    *pieces, last = client.stream_chat(messages=messages, sampling=SHORT)
    streamed = "".join(piece.message.content for piece in pieces)
    assert whole.message.content == streamed == direct["choices"][0]["message"]["content"]
    tokens = direct["usage"]["prompt_tokens"]
    assert last.usage == api.Usage(prompt_tokens=tokens, cached_tokens=tokens - 1, completion_tokens=4)
    assert whole.finish_reason == last.finish_reason == api.FINISH_REASON_LENGTH


async def test_the_async_client_completes_text_or_its_tokens(mesh, bare):
    prompt = text("async", 30)
    async with AsyncClient(mesh.address, api_key=KEY) as client:
        whole = await client.complete(prompt=prompt, sampling=SHORT)
        tokens = await client.tokenize(text=prompt, add_special=True)
        pieces = [piece async for piece in client.stream_complete(tokens=tokens, sampling=SHORT)]
    assert whole.text == "".join(piece.text for piece in pieces)
    assert whole.text == bare.post("/v1/completions", prompt=prompt, **SHORT)["choices"][0]["text"]
    assert pieces[-1].usage.cached_tokens == len(tokens) - 1


def test_a_tool_call_comes_back_typed_and_can_be_answered(client):
    tools = [{"name": "ping", "parameters_json": '{"type": "object", "properties": {}}'}]
    # A random model would not begin a call by itself; once in one, the grammar leads it.
    begun = [user("tool"), {"role": "assistant", "content": "<tool_call>\n"}]
    first = client.chat(messages=begun, tools=tools, tool_choice="required", sampling=SHORT | {"max_tokens": 80})
    call = first.message.tool_calls[0]
    assert (call.name, json.loads(call.arguments_json)) == ("ping", {})
    messages = [begun[0], first.message, {"role": "tool", "tool_call_id": call.id, "content": "pong"}]
    assert client.chat(messages=messages, tools=tools, sampling=SHORT).usage.cached_tokens >= first.usage.prompt_tokens


def test_a_warmed_prefix_is_in_the_store_and_serves_http(mesh, client):
    prefix, before = [system("warm", 300)], mesh.workers()[0]["store_bytes"]
    warmed = client.warm(chat={"messages": prefix, "cache_salt": "warm"})
    assert (warmed.cached_tokens, warmed.completion_tokens) == (0, 0)
    eventually(lambda: mesh.workers()[0]["store_bytes"] > before)
    assert reused(mesh.chat([*prefix, user(1)], cache_salt="warm")) > warmed.prompt_tokens - 10 > 800


@pytest.mark.parametrize(
    ("method", "fields", "code", "cause"),
    [
        ("chat", {}, "INVALID_ARGUMENT", "messages"),
        ("chat", {"messages": [{"role": "robot"}]}, "INVALID_ARGUMENT", "messages.role"),
        ("chat", {"messages": [user(1)], "tools": [{"parameters_json": "{"}]}, "INVALID_ARGUMENT", "parameters_json"),
        ("stream_complete", {}, "INVALID_ARGUMENT", "exactly one of"),
        ("stream_complete", {"tokens": [5] * 70_000}, "OUT_OF_RANGE", "70000 tokens"),
        ("warm", {"completion": {"tokens": [5] * 70_000}}, "OUT_OF_RANGE", "70000 tokens"),
        ("warm", {}, "INVALID_ARGUMENT", "`chat` or `completion`"),
    ],
)
def test_a_mistake_gets_its_status_and_its_cause(client, method, fields, code, cause):
    with pytest.raises(grpc.RpcError) as error:
        list(getattr(client, method)(**fields))
    assert (error.value.code().name, cause in error.value.details()) == (code, True)


async def test_a_deadline_a_closed_stream_and_a_cancelled_task_each_free_the_slot(mesh, client):
    # Left alone, each request would run for many minutes.
    def until_busy(slots):
        return asyncio.to_thread(eventually, lambda: mesh.busy_slots() == slots, 30)

    with pytest.raises(grpc.RpcError) as error:
        client.chat(messages=[user(1)], timeout=0.5)
    assert error.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    await until_busy(0)
    stream = client.stream_chat(messages=[user(2)])
    next(stream)
    async with AsyncClient(mesh.address, api_key=KEY) as other:
        task = asyncio.create_task(other.chat(messages=[user(3)]))
        await until_busy(2)
        stream.close()
        task.cancel()
        await until_busy(0)


def test_grpcurl_needs_only_reflection(mesh):
    program = programs.install("grpcurl", "grpcurl")

    def grpcurl(method, *options):
        command = [program, "-plaintext", "-H", f"x-api-key: {KEY}", *options, mesh.address, method]
        return subprocess.check_output(command, text=True)

    assert {"kvmesh.v1.Inference", "kvmesh.v1.Admin"} <= set(grpcurl("list").split())
    request = json.dumps({"messages": [user(1)], "sampling": SHORT})
    assert json.loads(grpcurl("kvmesh.v1.Inference/Chat", "-d", request))["usage"]["completion_tokens"] == 4
    assert json.loads(grpcurl("kvmesh.v1.Admin/ListWorkers"))["workers"][0]["state"] == "ready"


@pytest.mark.parametrize(
    "example", sorted(Path(__file__).parent.parent.glob("examples/*.py")), ids=lambda path: path.stem
)
def test_every_example_runs_and_reuses_tokens(mesh, example):
    address = mesh.address if example.name.startswith("grpc") else mesh.url.removeprefix("http://")
    output = subprocess.check_output([sys.executable, example, address, KEY], text=True)
    assert int(re.findall(r"reused (\d+) of \d+ tokens", output)[-1]) > 20


def test_a_worker_is_drained_and_resumed(client):
    [worker] = client.workers()
    assert client.drain(worker.id).state == "drained"
    with pytest.raises(grpc.RpcError) as error:
        client.chat(messages=[user(1)], sampling=SHORT)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE
    assert client.resume(worker.id).state == "ready"
    assert client.chat(messages=[user(1)], sampling=SHORT).message.content
