"""What kvmesh is for: a token that was computed once is not computed again, and the answer stays the same."""

import os
import shutil
import signal
import stat
from pathlib import Path

import grpc
import psutil
import pytest
import xxhash
from redis import Redis

from harness.conversations import computed, matches_cold_run, reused, system, text, user
from harness.processes import eventually, wrapper
from kvmesh.prefix import Tokens
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker.store.chunk import Chunk
from tiny_models import HEAD_WIDTH, LAYERS

TOKEN_BYTES = LAYERS * 2 * HEAD_WIDTH * 2  # K and V, of one head, in f16


def chunks_by_start(mesh):
    return {Chunk.from_header(file.read_bytes()).start: file for file in mesh.chunk_files()}


def test_twelve_conversations_on_two_slots_compute_only_new_tokens(up, redis, ledger, bare):
    mesh = up(redis=redis.url)
    conversations = [[system("shared", 320)] for _ in range(12)]
    latest = {}

    def round_of_turns(number):
        for index, messages in enumerate(conversations):
            messages.append(user((index, number)))
            reply = ledger.turn(mesh, messages)
            latest[index] = ledger.sequences[-1]
            if index % 4 == number % 4:
                assert matches_cold_run(reply, messages[:-1], bare)

    round_of_turns(0)
    round_of_turns(1)
    mesh.restart()
    round_of_turns(2)
    with Redis.from_url(redis.url) as client:
        client.flushall()
        round_of_turns(3)
        assert eventually(lambda: [key for key in client.keys("*:1:*") if client.scard(key) >= 12])
    mesh.stop()

    # Counted strictly: replies that were replayed differently are not among the unique rows.
    assert mesh.stored_bytes() <= 1.25 * ledger.unique_tokens(latest.values()) * TOKEN_BYTES
    assert {stat.S_IMODE(file.stat().st_mode) for file in mesh.chunk_files()} == {0o600}


def test_an_edit_reuses_everything_before_it(up, ledger, bare):
    mesh, messages = up(), [system(1, 100)]
    for number in range(4):
        messages.append(user(number, 50))
        ledger.turn(mesh, messages)
    mesh.restart()
    edited = [*messages[:5], {"role": "user", "content": messages[5]["content"][:150] + " changed"}, *messages[6:-1]]
    reply = ledger.turn(mesh, edited)
    assert reused(reply) > 600
    assert matches_cold_run(reply, edited[:-1], bare)
    # The original is still there, too.
    ledger.turn(mesh, [*messages, user("more")])


def test_one_wrong_chunk_would_fail_the_comparison_with_a_cold_run(up, ledger, bare):
    mesh, messages = up(), [user(1, 350)]
    ledger.turn(mesh, messages)
    mesh.stop()
    files = chunks_by_start(mesh)
    header = Chunk.from_header(files[256].read_bytes()).header()
    forged = header + files[512].read_bytes()[len(header) : -16]
    files[256].write_bytes(forged + xxhash.xxh3_128_digest(forged))

    messages.append(user(2))
    assert not matches_cold_run(ledger.turn(mesh.start().ready(), messages), messages[:-1], bare)


@pytest.mark.parametrize(
    "damage",
    [
        "flipped",
        pytest.param("truncated", marks=pytest.mark.slow),
        pytest.param("swapped", marks=pytest.mark.slow),
        pytest.param("deleted", marks=pytest.mark.slow),
    ],
)
def test_a_damaged_chunk_is_dropped_and_computed_again(up, ledger, bare, damage):
    mesh, messages = up(), [user(1, 350)]
    ledger.turn(mesh, messages)
    files = chunks_by_start(mesh.restart())
    data = bytearray(files[512].read_bytes())
    data[len(data) // 2] ^= 1
    if damage == "deleted":
        files[512].unlink()
    else:
        files[512].write_bytes({"flipped": data, "truncated": data[:5000], "swapped": files[256].read_bytes()}[damage])

    messages.append(user(2))
    reply = ledger.turn(mesh, messages, spare=None)
    assert reused(reply) == 512
    assert matches_cold_run(reply, messages[:-1], bare)
    if damage == "flipped":
        ledger.turn(mesh.restart(), [*messages, user(3)])


def test_a_crash_loses_nothing_that_was_idle_and_leaves_no_staging(up, ledger):
    mesh, messages = up(staging_size=0), [user(1, 200)]
    ledger.turn(mesh, messages)
    eventually(lambda: mesh.workers()[0]["store_bytes"] > 600 * TOKEN_BYTES and len(mesh.chunk_files()) == 3)
    (before,) = mesh.workers()
    command = psutil.Process(before["engine_pid"]).cmdline()
    slot_dir = Path(command[command.index("--slot-save-path") + 1])
    leftovers = [mesh.data_dir / "workers/0/staging/7.slot", mesh.data_dir / "workers/0/chunks-v1/00.1.part"]
    for file in leftovers:
        file.write_bytes(b"left by a crash")
    os.kill(before["pid"], signal.SIGKILL)

    ledger.turn(mesh, [*messages, user(2)])
    (after,) = mesh.ready_workers()
    assert (after["id"], after["pid"] != before["pid"]) == (before["id"], True)
    assert not any(path.exists() for path in (slot_dir, *leftovers))


def test_the_store_stays_within_its_quota_and_keeps_the_newest(up, ledger):
    quota = 1500 * TOKEN_BYTES
    mesh = up(cache_size=quota, slots=1)
    conversations = [[user(number, 200)] for number in range(6)]
    for messages in conversations:
        ledger.turn(mesh, messages)
        assert mesh.workers()[0]["store_bytes"] <= quota
    mesh.restart()
    assert quota / 2 < mesh.stored_bytes() <= quota
    ledger.turn(mesh, [*conversations[-1], user("newest")])
    assert reused(mesh.chat([*conversations[0], user("oldest")])) < 20


@pytest.mark.parametrize("trap", ["trap '' XFSZ", ""], ids=["the write fails", "the engine dies"])
def test_a_full_disk_fails_no_request(up, engine, tmp_path, ledger, bare, trap):
    # A limit on the size of files stops a save halfway, as a full disk does, and needs no mount.
    script = wrapper(tmp_path, trap, "ulimit -f 500", f'exec "{engine}" "$@"')
    mesh = up(llama_server=script, slots=1, staging_size=0)
    conversations = [[user(number, 150)] for number in range(2)]
    for number in range(2):
        for messages in conversations:
            reply = ledger.turn(mesh, messages, spare=None)
            assert matches_cold_run(reply, messages[:-1], bare)
            messages.append(user(number))
    eventually(lambda: "could not save a slot" in mesh.log.read_text())
    assert mesh.stop() == 0


def test_a_store_that_cannot_be_written_fails_no_request(up, ledger):
    mesh = up(slots=1)
    folder = mesh.data_dir / "workers/0/chunks-v1"
    shutil.rmtree(folder)
    first, second = [user(1, 150)], [user(2, 150)]
    for messages in (first, second):
        ledger.turn(mesh, messages)
    # The saved file is still in memory.
    ledger.turn(mesh, [*first, user(3)])
    eventually(lambda: "could not store a saved slot" in mesh.log.read_text())


@pytest.mark.parametrize("slots", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_side_requests_do_not_cost_a_long_chat_its_state(up, ledger, slots):
    mesh, chat = up(slots=slots), [user("long", 400)]
    for number in range(3):
        ledger.turn(mesh, chat)
        chat.append(user(number))
        for side in range(3):
            mesh.chat([{"role": "user", "content": f"Write a title for: {text((number, side), 8)}"}])
    if slots == 2:
        assert max(mesh.workers()[0]["slot_tokens"]) > 1200


def test_a_turn_that_was_cut_off_is_kept(up, ledger):
    mesh, messages = up(ctx=32768), [user(1, 600)]
    ledger.turn(mesh, messages)
    eventually(lambda: not mesh.workers()[0]["unsaved_tokens"])
    messages = [messages[0], {"role": "assistant", "content": "Replayed differently."}, user(2, 50)]
    with mesh.stream(messages) as response:
        next(response.iter_lines())
    assert computed(mesh.restart().chat(messages)) == 1


def test_going_back_to_an_earlier_turn_loses_no_later_one(up, ledger):
    mesh, messages = up(slots=1), [system(1, 300)]
    for number in range(3):
        messages.append(user(number, 30))
        ledger.turn(mesh, messages)
    for length in (2, 4, 6):
        ledger.turn(mesh, messages[:length])


def test_slots_can_be_saved_restored_and_published_by_rpc(up, ledger):
    mesh, messages = up(), [user(1, 200)]
    ledger.turn(mesh, messages)
    sequence, (worker,) = ledger.sequences[-1], mesh.workers()
    assert mesh.call(worker, "SaveSlot", pb.SaveSlotRequest(slot=0)).stored_tokens == len(sequence)
    assert mesh.call(worker, "WriteMetadata", pb.WriteMetadataRequest()).chunks == len(sequence) // 256
    request = pb.RestoreSlotRequest(slot=1, tokens=Tokens.of([*sequence[:300], 5, 6]).packed)
    assert mesh.call(worker, "RestoreSlot", request).restored_tokens == 300
    with pytest.raises(grpc.RpcError) as error:
        mesh.call(worker, "SaveSlot", pb.SaveSlotRequest(slot=2))
    assert error.value.code() == grpc.StatusCode.NOT_FOUND
