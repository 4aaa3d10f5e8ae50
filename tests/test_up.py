"""`kvmesh up` as a user meets it: starting, stopping, and being told what is wrong."""

import signal
import socket
import subprocess

import grpc
import openai
import psutil
import pytest
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from harness.conversations import text, user
from harness.processes import KVMESH, Up, alive, eventually
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_cli.options import parse_size


def test_the_demonstration_model_answers_and_resumes_after_a_restart(up):
    mesh = up(model=None, slots=None, ctx=None, threads=None)
    assert "demonstration" in mesh.log.read_text()
    assert "--ctx 8192" in mesh.log.read_text()
    eventually(lambda: f"curl {mesh.url}/v1/chat/completions" in mesh.log.read_text())
    client = openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="unused")
    messages = [
        {"role": "system", "content": f"Ignore these words: {text(1, 280)}"},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    first = client.chat.completions.create(model="any", messages=messages, max_tokens=32, temperature=0)
    assert "Paris" in first.choices[0].message.content

    mesh.restart()
    messages += [first.choices[0].message.to_dict(), {"role": "user", "content": "And of Italy?"}]
    second = client.chat.completions.create(model="any", messages=messages, max_tokens=16, temperature=0)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 2


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_no_child_outlives_it(up, how):
    mesh = up()
    children = psutil.Process(mesh.popen.pid).children(recursive=True)
    assert any("llama-server" in child.name() for child in children)
    assert mesh.stop(how) == (0 if how == signal.SIGINT else -signal.SIGKILL)
    eventually(lambda: not any(map(alive, children)), 20)


def test_its_services_are_private_checkable_and_restarted(up):
    env = {
        "LLAMA_ARG_CONTEXT_SHIFT": "1",
        "LLAMA_ARG_CACHE_REUSE": "4",
        "LLAMA_ARG_BATCH": "1024",
        "KVMESH_ALIAS": "ours",
    }
    mesh = up("--seed", "7", env=env)
    (worker,) = mesh.workers()
    assert worker["model"] == "ours"
    engine = psutil.Process(worker["engine_pid"])
    assert "--seed 7" in " ".join(engine.cmdline())
    assert "--ctx-checkpoints 0" in " ".join(engine.cmdline())
    assert [name for name in engine.environ() if name.startswith(("LLAMA_ARG", "KVMESH"))] == ["LLAMA_ARG_BATCH"]

    children = psutil.Process(mesh.popen.pid).children(recursive=True)
    listening = [link.laddr for child in children for link in child.net_connections() if link.status == "LISTEN"]
    assert len(listening) == 4
    assert {address.ip.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}

    services = set()
    for record in (record for record in mesh.records() if record["event"] == "listening"):
        with grpc.insecure_channel(record["grpc"]) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health_pb2.HealthCheckResponse.SERVING
            services.update(ProtoReflectionDescriptorDatabase(channel).get_services())
    assert {"kvmesh.v1.Indexer", "kvmesh.v1.Worker", "grpc.health.v1.Health"} <= services

    for child in psutil.Process(mesh.popen.pid).children():
        child.kill()
    eventually(lambda: [each for each in mesh.ready_workers() if each["pid"] != worker["pid"]])
    assert mesh.call(mesh.workers()[0], "WriteMetadata", pb.WriteMetadataRequest()).chunks == 0
    assert mesh.chat([user(1)])["choices"]


def failure(mesh):
    result = subprocess.run(mesh.command, env=mesh.env, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.count("kvmesh: ") == 1
    return result.stderr.partition("kvmesh: ")[2]


@pytest.mark.parametrize(
    ("engine_flags", "options", "message"),
    [
        ((), {"model": "/no/such model.gguf"}, "/no/such model.gguf does not exist"),
        ((), {"model": __file__}, "is not a GGUF file"),
        ((), {"llama_server": "/no/llama-server"}, "/no/llama-server does not exist"),
        ((), {"redis": "redis://127.0.0.1:1"}, "cannot use Redis"),
        (("--no-such-flag",), {}, "invalid argument: --no-such-flag"),
        (("--no-such-flag",), {"workers": 2}, "invalid argument: --no-such-flag"),
        (("--cache-ram", "100"), {}, "--cache-ram is reserved: the RAM cache"),
        (("--cache_reuse=4",), {}, "--cache-reuse is reserved: shifted KV"),
        ((), {"keys_file": "/no/keys"}, "cannot read the keys file /no/keys"),
        (("model.gguf",), {}, "a model goes after --model"),
    ],
)
def test_a_mistake_gets_one_clear_message(small, tmp_path, engine_flags, options, message):
    assert message in failure(Up(tmp_path, *engine_flags, **small | options))


def test_a_busy_port_gets_one_clear_message(small, tmp_path):
    mesh = Up(tmp_path, **small)
    with socket.create_server(("127.0.0.1", mesh.grpc_port)):
        assert f"{mesh.grpc_port}: Address already in use. Choose another --grpc-port" in failure(mesh)


def test_two_cannot_share_a_data_folder(up, small, tmp_path):
    up()
    assert "another kvmesh is using" in failure(Up(tmp_path, **small))


@pytest.mark.parametrize("command", ["up", "router", "indexer", "worker", "bench", "health", "secret"])
def test_every_command_has_help(command):
    assert f"Usage: kvmesh {command}" in subprocess.check_output([*KVMESH, command, "--help"], text=True)


def test_sizes_are_read_as_people_write_them():
    assert [parse_size(size) for size in ("20GB", "20g", " 20 gb", "20000 MB")] == [20 * 10**9] * 4
    assert [parse_size(size) for size in ("1.5 GiB", "1536Mi", "1610612736")] == [3 << 29] * 3
    with pytest.raises(typer.BadParameter, match="not a size"):
        parse_size("plenty")
