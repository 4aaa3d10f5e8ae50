"""`kvmesh doctor` tries the real cache, and says what it found."""

import subprocess

from harness.attached import UsersServer
from harness.conversations import computed, user
from harness.processes import KVMESH, flags
from tiny_models import tiny_model


def doctor(tmp_path, *engine_flags, **options):
    command = [*KVMESH, "doctor", *flags(data_dir=tmp_path / "data", **options), "--", *engine_flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "Traceback" not in result.stderr, result.stderr
    assert not list((tmp_path / "data").iterdir())
    return result.returncode, result.stdout + result.stderr


def test_it_says_what_is_cached_and_what_to_change(small, tmp_path):
    status, text = doctor(tmp_path, "-fa", "off", **small | {"model": tiny_model("lfm2"), "ctx": 1024, "port": 1234})
    assert status == 0, text
    for part in ("recurrent state", "--flash-attn on", " a token", "ms to restore", "match a cold run", "cache works"):
        assert part in text


def test_it_fails_when_the_store_is_too_small_to_resume_from(small, tmp_path):
    status, text = doctor(tmp_path, **small | {"ctx": 1024}, cache_size="10kB")
    assert status == 1
    assert "Raise --cache-size" in text


def test_it_names_an_attached_servers_mode_and_leaves_its_conversations(start, engine, model, tmp_path):
    server = start(UsersServer(engine, tmp_path, "-m", model, "-np", 2, "-c", 2048, "--cache-ram", 0)).ready()
    conversations = [[user(("theirs", number), 100)] for number in range(2)]
    for number, messages in enumerate(conversations):
        server.chat(messages, id_slot=number)
    for slot_dir, mode in ((server.slot_dir, "chunk store"), (None, "whole snapshots")):
        status, text = doctor(tmp_path, attach=server.url, slot_dir=slot_dir)
        assert status == 0, text
        assert mode in text
    assert [computed(server.chat(messages)) for messages in conversations] == [1, 1]


def test_it_fails_and_names_the_flag_when_a_server_does_not_save(start, engine, model, tmp_path):
    server = start(UsersServer(engine, tmp_path, "-m", model, saves=False)).ready()
    status, text = doctor(tmp_path, attach=server.url)
    assert status == 1
    assert "--slot-save-path" in text
