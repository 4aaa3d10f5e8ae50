"""kvmesh in front of a llama-server that it did not start."""

import asyncio
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing
from functools import partial

import pytest

from harness.attached import Swap, UsersServer, saved
from harness.conversations import WITH_LOGPROBS, Ledger, computed, distance, matches_cold_run, reused, user
from harness.processes import KVMESH, BareEngine, Kvmesh, Up, eventually, free_port
from kvmesh import rpc
from kvmesh.errors import SetupError
from kvmesh.tasks import Notifier, race
from kvmesh.trust import Trust
from kvmesh.v1.indexer_pb2 import Member
from kvmesh.v1.worker_pb2 import STATE_READY
from kvmesh_cli.attach import attachment
from kvmesh_cli.engine_setup import EngineOptions
from kvmesh_worker.archive import Archive
from kvmesh_worker.attach.remote import Target
from kvmesh_worker.process import open_engines
from kvmesh_worker.store.store import ChunkStore
from kvmesh_worker.worker import Worker
from tiny_adapters import lora
from tiny_models import tiny_model

# The previous reply, and the tokens between a checkpoint and the end of its prompt.
SPARE = 32 + 16


@pytest.fixture
def serve(start, engine, tmp_path):
    return lambda *flags, **options: start(UsersServer(engine, tmp_path, *flags, **options)).ready()


@pytest.fixture
def attach(start, redis_program, tmp_path):
    def attach(server, **options):
        options = {"slot_dir": tmp_path / "slots", **options}
        return start(Up(tmp_path, attach=server.url, redis_server=redis_program, **options)).ready()

    return attach


def turn(ledger, mesh, messages, after=lambda: None, spare=SPARE, **fields):
    messages.append(user((len(messages), messages), 20))
    reply = ledger.turn(mesh, messages, spare=spare, **fields)
    after()
    assert matches_cold_run(reply, messages[:-1], ledger.bare)
    return reply


def opening(seed):
    return [user(seed, 100), {"role": "assistant", "content": "Go on."}]


def storage(mesh):
    return [worker["storage"] for worker in mesh.workers()]


def test_conversations_survive_other_clients_and_restarts_but_not_other_weights(serve, attach, model, ledger):
    server = serve("-m", model)
    mesh, conversations = attach(server), [opening(number) for number in range(3)]
    assert storage(mesh) == ["rows"]
    for messages in conversations:
        turn(ledger, mesh, messages)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda messages: turn(ledger, mesh, messages), conversations))
    turn(ledger, mesh, conversations[0])
    saved(mesh)
    for number in range(4):
        server.chat([user(("another client", number), 100)], id_slot=number)
    turn(ledger, mesh, conversations[0], after=lambda: server.chat([user("at once", 5)]))
    # That moved the turn to the server's RAM cache before kvmesh has saved it.
    turn(ledger, mesh, conversations[0])
    saved(mesh)

    server.restart()
    turn(ledger, mesh, conversations[0])
    saved(mesh)
    server.restart(tiny_model(seed=1))
    assert reused(mesh.chat(conversations[0][:-1])) == 0
    server.restart(model)
    turn(ledger, mesh, conversations[0])
    assert mesh.stop() == 0
    assert server.popen.poll() is None
    assert not list(server.slot_dir.iterdir())


def test_what_the_server_would_reuse_is_kept_and_never_stored(serve, attach, model, ledger):
    server, messages = serve("-m", model, "-np", 1, "--cache-ram", 0), opening("direct")
    turn(ledger, server, messages)
    mesh = attach(server)
    turn(ledger, mesh, messages)
    saved(mesh)
    assert not mesh.chunk_files()

    messages = opening("both ways")
    turn(ledger, mesh, messages)
    saved(mesh)
    messages += [user("long", 100), {"role": "assistant", "content": "Yes."}]
    turn(ledger, server, messages)
    turn(ledger, mesh, messages)


@pytest.mark.parametrize("flags", [(), ("-np", 1), ("-np", 2)])
def test_a_longer_state_in_the_servers_ram_cache_beats_a_shorter_one_in_the_store(serve, attach, model, ledger, flags):
    server, messages = serve("-m", model, *flags), opening("parked")
    mesh = attach(server)
    turn(ledger, mesh, messages)
    saved(mesh)
    messages += [user("long", 100), {"role": "assistant", "content": "Yes."}]
    turn(ledger, server, messages)
    for number in range(4):
        server.post("/completion", prompt=[300 + number] * 50, n_predict=1)
    turn(ledger, mesh, messages)


def test_shifted_state_is_never_stored(serve, attach, model, bare):
    server = serve("-m", model, "-np", 1, "-c", 512, "--context-shift", "--cache-reuse", 16)
    mesh, head, cut, tail = attach(server), user("head", 20), user("cut", 20), user("tail", 100)
    assert mesh.chat([head, tail], max_tokens=200, ignore_eos=True, n_keep=-1)["usage"]["total_tokens"] > 512
    saved(mesh)
    assert not mesh.chunk_files()

    mesh.chat([{"role": "user", "content": cut["content"] + " " + tail["content"]}])
    assert matches_cold_run(mesh.chat([tail], **WITH_LOGPROBS), [tail], bare)


def test_a_sleeping_model_is_woken_only_by_a_request_which_resumes(serve, attach, model, ledger):
    server, messages = serve("-m", model, "--sleep-idle-seconds", 1), opening("sleep")
    mesh = attach(server)
    turn(ledger, mesh, messages)
    eventually(server.sleeping)
    # Longer than two polls.
    time.sleep(2.5)
    assert server.sleeping()
    assert mesh.http.get("/health").status_code == 200
    turn(ledger, mesh, messages)


def a_b_a(mesh, ledger):
    messages = opening("swap")
    assert [each["id"] for each in mesh.http.get("/v1/models").json()["data"]] == ["a", "b"]
    turn(ledger, mesh, messages, model="a")
    assert reused(mesh.chat(messages[:-1], model="b")) == 0
    turn(ledger, mesh, messages, model="a")


def test_router_mode_resumes_a_model_after_another_and_loads_none_unasked(serve, attach, model, ledger, tmp_path):
    (models := tmp_path / "models").mkdir()
    shutil.copy(model, models / "a.gguf")
    shutil.copy(tiny_model(seed=1), models / "b.gguf")
    server = serve("--models-dir", models, "--models-max", 1)
    mesh = attach(server)
    assert server.loaded() == []
    a_b_a(mesh, ledger)
    assert server.loaded() == ["a"]


def test_llama_swap_resumes_a_model_after_another_and_loads_none_unasked(engine, attach, model, ledger, tmp_path):
    models = {"a": model, "b": tiny_model(seed=1)}
    with closing(Swap({name: UsersServer(engine, tmp_path, "-m", path) for name, path in models.items()})) as swap:
        mesh = attach(swap)
        assert swap.loads == []
        a_b_a(mesh, ledger)
        assert mesh.stop() == 0
        assert swap.loads == ["a", "b", "a"]


@pytest.mark.parametrize(("architecture", "reachable"), [("lfm2", True), ("mamba", False)])
def test_state_that_cannot_be_cut_resumes_and_repeats(serve, attach, start, engine, tmp_path, architecture, reachable):
    model = tiny_model(architecture)
    server, bare = serve("-m", model, "-np", 1), start(BareEngine(engine, model, tmp_path))
    mesh = attach(server) if reachable else attach(server, slot_dir=None)
    ledger, conversations = Ledger(bare.ready()), [opening("one"), [user("other", 40), *opening("two")[1:]]]
    for messages in conversations * 2:
        turn(ledger, mesh, messages)
    for _ in range(3):
        assert computed(mesh.chat(conversations[0][:-1], max_tokens=1)) <= 16
    # A client of the server itself, whose prompt leaves the restored one early, finds no stale checkpoint.
    edited = [*conversations[0][:2], user("edited")]
    assert matches_cold_run(server.chat(edited, **WITH_LOGPROBS), edited, bare)


@pytest.mark.slow
def test_without_the_slot_folder_snapshots_last_until_the_model_changes(serve, attach, model, ledger):
    server = serve("-m", model, "-np", 1, "--cache-ram", 0)
    mesh, conversations = attach(server, slot_dir=None), [opening("one"), opening("two")]
    assert storage(mesh) == ["snapshots"]
    assert "--slot-dir" in mesh.log.read_text()
    for number in range(17):
        mesh.post("/completion", prompt=[100 + number] * 40, n_predict=1)
    for messages in conversations * 2:
        turn(ledger, mesh, messages)
    assert len(list(server.slot_dir.glob("*snapshot*"))) == 16
    mesh.restart()
    turn(ledger, mesh, conversations[0])
    server.restart(tiny_model(seed=1))
    assert reused(mesh.chat(conversations[0][:-1])) == 0


def test_a_change_of_the_global_adapter_is_a_miss(serve, attach, model, tmp_path):
    server, messages = serve("-m", model, "--lora", lora(tmp_path / "adapter.gguf", 1)), [user("adapter", 60)]
    mesh = attach(server)
    first = mesh.chat(messages, **WITH_LOGPROBS)
    saved(mesh)
    server.http.post("/lora-adapters", json=[{"id": 0, "scale": 0.25}])
    assert reused(mesh.chat(messages)) == 0
    server.http.post("/lora-adapters", json=[{"id": 0, "scale": 1}])
    again = mesh.chat(messages, **WITH_LOGPROBS)
    assert computed(again) == 1
    assert distance(again, first) < 0.015


def test_salted_requests_reuse_nothing_of_others(serve, attach, model):
    mesh, messages = attach(serve("-m", model)), [user("secret", 60)]
    assert [reused(mesh.chat(messages, cache_salt=salt)) > 0 for salt in ("a", "b", None, "a")] == [0, 0, 0, 1]


def test_the_servers_ram_cache_shows_no_tenant_anothers_prompt(serve, attach, model):
    mesh, known = attach(serve("-m", model, "-np", 1)), user("known", 30)
    secret = [known, user("secret", 100)]
    mesh.chat(secret, cache_salt="a")
    mesh.chat([known, user("other", 100)], cache_salt="b")
    assert reused(mesh.chat(secret, cache_salt="b")) < 150


def test_the_proxys_environment_routes_between_servers_that_do_not_save(
    serve, start, model, ledger, redis_program, tmp_path
):
    # The first sits on the port after kvmesh's.
    first = serve("-m", model, "-np", 2, saves=False)
    second, port = serve("-m", model, "-np", 2, "--no-slots", saves=False), first.port - 1
    backends = f'[{{"url": "{first.url}", "n_slots": 1}}, {{"url": "{second.url}", "n_slots": 2}}]'
    env = {"BACKENDS": backends, "PORT": str(port), "MODEL_ID": "mine", "REQUEST_TIMEOUT": "30"}
    command = [*KVMESH, "up", "--data-dir", tmp_path / "data", "--redis-server", redis_program]
    mesh = start(Kvmesh(command, tmp_path / "up.log", port, env)).ready()
    assert [each["id"] for each in mesh.http.get("/v1/models").json()["data"]] == ["mine"]
    assert sorted(worker["slots"] for worker in mesh.workers()) == [1, 2]
    assert storage(mesh) == [None, None]
    assert "--slot-save-path" in mesh.log.read_text()
    messages = opening("routed")
    for _ in range(3):
        turn(ledger, mesh, messages)


async def test_a_worker_is_not_ready_before_it_knows_a_running_servers_slots(serve, model, tmp_path):
    target, changed, trust = Target(serve("-m", model, "-np", 2).url), Notifier(), Trust()
    async with AsyncExitStack() as stack:
        staging, start = await open_engines(stack, target, tmp_path, 0)
        archive = Archive(ChunkStore(tmp_path, changed, quota=None), staging)
        # It is never called, since the publisher does not run.
        indexer = await stack.enter_async_context(rpc.open_channel(f"127.0.0.1:{free_port()}", trust))
        worker, seen = Worker(Member(), archive, changed, indexer, trust, 0), []

        async def watch():
            while worker.state != STATE_READY:
                await asyncio.sleep(0)
            seen.append(len(worker.status().slots))

        await race(watch(), worker.supervise(partial(start, archive, worker.standby)))
    assert seen == [2]


def options(model=None):
    return EngineOptions(model, None, None, None, None, None, [])


def test_the_proxys_environment_counts_only_when_it_names_the_server():
    env = {"LLAMA_URL": "http://127.0.0.1:1", "N_SLOTS": "3", "PORT": "9000", "REQUEST_TIMEOUT": "2.5"}
    found = attachment(None, None, None, options(), env)
    assert (found.backends[0].n_slots, found.port, found.timeout) == (3, 9000, 2.5)
    assert attachment(None, None, None, options("mine.gguf"), env) is None
    assert attachment(None, None, None, options(), {"PORT": "not even a number"}) is None
    assert attachment(["http://127.0.0.1:2"], None, None, options(), env).port is None
    for name, value in {"BACKENDS": "[]", "N_SLOTS": "two", "PORT": "70000"}.items():
        with pytest.raises(SetupError, match=name):
            attachment(None, None, None, options(), env | {name: value})


def test_a_server_that_is_not_there_is_named(tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    command = [*KVMESH, "up", "--attach", url, "--port", str(free_port()), "--data-dir", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert f"cannot attach to {url}" in result.stderr
