"""`kvmesh status` and `kvmesh cache`, as an operator runs them."""

import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import redis

from harness.conversations import reused, system, user
from harness.fleet import worker_id
from harness.processes import KVMESH, Up, eventually
from kvmesh.prefix import Tokens

ADMIN = {"Authorization": "Bearer boss"}


def kvmesh(server, *words, status=0):
    done = subprocess.run([*KVMESH, *words, "--url", f"{server.url}/v1/"], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def ask(server, *words, status=0):
    return json.loads(kvmesh(server, *words, "--json", "--admin-key", "boss", status=status).stdout)


def chat(server, key, messages, **fields):
    body, as_tenant = {"messages": messages, "max_tokens": 2, **fields}, {"Authorization": f"Bearer {key}"}
    return server.http.post("/v1/chat/completions", json=body, headers=as_tenant).raise_for_status().json()


def settle(server):
    eventually(lambda: not any(worker["unsaved_tokens"] for worker in server.workers()))
    server.http.get("/admin/cache")


@pytest.fixture(scope="module")
def mesh(start_for_module, small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("operated")
    (folder / "keys").write_text("ann-key ann\nbob-key\n")
    server = start_for_module(Up(folder, **small, workers=2, keys_file=folder / "keys", admin_key="boss")).ready()
    server.http.headers.update(ADMIN)
    return server


def files_with(mesh, tokens):
    """Every file of the stores and the staging folders that holds those tokens."""
    engines = [psutil.Process(worker["engine_pid"]).cmdline() for worker in mesh.workers()]
    folders = [mesh.data_dir, *(Path(words[words.index("--slot-save-path") + 1]) for words in engines)]
    files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
    return [file for file in files if Tokens.of(tokens).packed in file.read_bytes()]


def test_purging_a_tenant_removes_all_of_its_state_and_none_of_another(mesh, bare):
    anns, salted, bobs = ([system(seed, 200), user(seed)] for seed in ("ann", "salted", "bob"))
    chat(mesh, "ann-key", anns)
    chat(mesh, "ann-key", salted, cache_salt="pepper")
    chat(mesh, "bob-key", bobs, cache_salt="salt")
    settle(mesh)
    # Each worker gets a copy of what the other holds.
    for worker in mesh.workers():
        for action in ("drain", "resume"):
            mesh.http.post(f"/admin/workers/{worker['id']}/{action}").raise_for_status()
    for key, messages, fields in (("bob-key", bobs, {"cache_salt": "salt"}), ("ann-key", anns, {})):
        assert reused(chat(mesh, key, [*messages, user("more")], **fields)) > 500
    secrets = [bare.tokens(messages)[40:60] for messages in (anns, salted)]
    assert all(files_with(mesh, secret) for secret in secrets)
    assert "ann" in {owner["tenant"] for owner in ask(mesh, "cache", "stats")["owners"]}

    purged = ask(mesh, "cache", "purge", "--tenant", "ann")
    assert [worker["bytes"] > 0 for worker in purged["workers"]] == [True, True]
    assert sum(worker["slots"] for worker in purged["workers"]) >= 1
    assert not any(files_with(mesh, secret) for secret in secrets)
    assert reused(chat(mesh, "ann-key", anns)) == 0
    assert reused(chat(mesh, "ann-key", salted, cache_salt="pepper")) == 0
    assert reused(chat(mesh, "bob-key", bobs, cache_salt="salt")) > 500


def test_the_listings_agree_with_the_files(mesh):
    # A sequence counts as used when it is saved.
    settle(mesh)
    length = chat(mesh, "ann-key", [system("listed", 150), user(1)])["usage"]["prompt_tokens"]
    settle(mesh)
    stats, (newest,) = ask(mesh, "cache", "stats"), ask(mesh, "cache", "ls", "--limit", "1")["sequences"]
    assert (stats["bytes"], stats["chunks"]) == (mesh.stored_bytes(), len(mesh.chunk_files()))
    assert (newest["tenant"], newest["model"]) == ("ann", mesh.workers()[0]["model"])
    assert length <= newest["tokens"] <= length + 2
    for words in (["status"], ["cache", "stats"], ["cache", "ls"]):
        assert newest["worker"] in kvmesh(mesh, *words, "--admin-key", "boss").stdout


def test_verify_drops_a_damaged_chunk_and_then_passes(mesh):
    chat(mesh, "bob-key", [system("verified", 150), user(1)])
    settle(mesh)
    victim = mesh.chunk_files()[0]
    victim.write_bytes(victim.read_bytes()[:-1000] + bytes(1000))
    assert sum(worker["damaged"] for worker in ask(mesh, "cache", "verify", status=1)["workers"]) == 1
    assert not victim.exists()
    assert sum(worker["chunks"] for worker in ask(mesh, "cache", "verify")["workers"]) == len(mesh.chunk_files())


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["status"], "needs its admin key"),
        (["cache", "purge", "--admin-key", "boss"], "say what to purge"),
        (["cache", "purge", "--admin-key", "boss", "--tenant", "anne"], "no tenant has that name"),
        (["cache", "purge", "--admin-key", "boss", "--model", "other"], "no model is named 'other'"),
    ],
)
def test_a_mistake_is_named_and_removes_nothing(mesh, words, complaint):
    settle(mesh)
    before = mesh.chunk_files()
    assert complaint in kvmesh(mesh, *words, status=1).stderr
    assert mesh.chunk_files() == before


def test_purging_a_model_spares_the_other_clears_the_index_and_names_a_dead_worker(fleet):
    first, dead = fleet.add_worker(alias="one"), fleet.add_worker(alias="one")
    second = fleet.add_worker("--rope-freq-base", "5000", alias="two")
    router = fleet.add_router().ready()
    dead.stop(signal.SIGKILL)
    messages = [system("models", 200), user(1)]
    for alias in ("one", "two"):
        router.chat(messages, model=alias)
    settle(router)
    client = redis.Redis.from_url(fleet.redis.url)

    def indexed(worker):
        return sum(client.scard(key) for key in client.scan_iter(f"*{worker_id(worker)}*", _type="set"))

    eventually(lambda: indexed(first) and indexed(second))
    done = kvmesh(router, "cache", "purge", "--model", "one", status=1)
    assert f"worker {worker_id(dead)} at 127.0.0.1" in done.stderr
    assert (indexed(first), list(first.folder.glob("chunks-v1/*.chunk"))) == (0, [])
    assert [reused(router.chat(messages, model=alias)) > 500 for alias in ("one", "two")] == [False, True]
