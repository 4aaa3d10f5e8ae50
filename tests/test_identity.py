"""State is reused exactly when it belongs: the same weights and settings, the same adapters, the same image."""

import os
import shutil

import pytest

import tiny_adapters
from harness.conversations import WITH_LOGPROBS, Ledger, matches_cold_run, reused, system, text, user
from harness.fleet import worker_id
from harness.processes import BareEngine, eventually, wrapper
from kvmesh_cli.provision import programs
from tiny_models import ARCHITECTURES, tiny_model

PROMPT = [user(1, 150)]


@pytest.fixture
def hit(fleet):
    """Starts a worker on the same store each time, and says whether it reuses the prompt."""
    routers = []

    def hit(*engine_flags, **options):
        worker = fleet.add_worker(*engine_flags, data_dir=fleet.folder / "store", **options)
        routers[:] = routers or [fleet.add_router()]
        eventually(lambda: [each for each in routers[0].ready_workers() if each["pid"] == worker.popen.pid])
        count = reused(routers[0].chat(PROMPT))
        worker.stop()
        assert count == 0 or count > 400
        return count > 0

    return hit


def test_other_weights_at_the_same_path_miss_and_the_same_weights_elsewhere_hit(hit, tmp_path, model):
    path = shutil.copy2(model, tmp_path / "model.gguf")
    assert not hit(model=path)
    # With the same inode, size and time of modification.
    path.write_bytes(tiny_model(seed=1).read_bytes())
    shutil.copystat(model, path)
    assert not hit(model=path)
    assert hit("-fa", "off", "--kv-unified", slots=3, ctx=2048)


def test_each_setting_that_changes_the_rows_is_a_miss(hit, tmp_path):
    lora, vector = tiny_adapters.lora(tmp_path / "lora.gguf", 0), tiny_adapters.control_vector(tmp_path / "cv.gguf", 0)
    assert not hit()
    assert not hit("-ctk", "q8_0")
    # So slight that only knowing the flag can tell.
    assert not hit("--rope-freq-base", "1000001")
    assert not hit(env={"LLAMA_ARG_ROPE_FREQ_SCALE": "0.999"})
    assert not hit("--control-vector-scaled", f"{vector}:0.01")
    assert not hit("--lora-scaled", f"{lora}:0.01")
    assert not hit("--lora-scaled", f"{lora}:0.02")
    assert hit("--lora-scaled", f"{shutil.copy(lora, tmp_path / 'copy.gguf')}:0.02")
    assert not hit("--lora-scaled", f"{tiny_adapters.lora(lora, 1)}:0.02")


def test_a_setting_that_we_cannot_see_opens_a_new_namespace_and_deletes_nothing(hit, engine, tmp_path):
    secretive = wrapper(tmp_path, f'exec "{engine}" "$@" --rope-freq-base 10000')
    assert [hit(), hit(llama_server=secretive), hit(llama_server=secretive), hit()] == [False, False, True, True]


def test_workers_that_differ_in_such_a_setting_take_nothing_from_each_other(fleet, engine, tmp_path, bare):
    odd = fleet.add_worker(llama_server=wrapper(tmp_path, f'exec "{engine}" "$@" --rope-freq-base 10000'))
    router = fleet.add_router().ready()
    router.chat(PROMPT)
    fleet.add_worker()
    eventually(lambda: len(router.ready_workers()) == 2)
    router.http.post(f"/admin/workers/{worker_id(odd)}/drain")
    reply = router.chat(PROMPT, **WITH_LOGPROBS)
    assert reused(reply) == 0
    assert matches_cold_run(reply, PROMPT, bare)


def test_a_requests_own_lora_never_meets_other_state(up, start, engine, model, tmp_path):
    flags = ("--lora", tiny_adapters.lora(tmp_path / "lora.gguf", 0))
    mesh, bare = up(*flags, slots=1), start(BareEngine(engine, model, tmp_path, *flags)).ready()
    counts = []
    for scale in (None, 0.3, 0.3, 0, None):
        fields = {} if scale is None else {"lora": [{"id": 0, "scale": scale}]}
        reply = mesh.chat(PROMPT, **fields, **WITH_LOGPROBS)
        assert matches_cold_run(reply, PROMPT, bare, **fields)
        counts.append(reused(reply) > 0)
    assert counts == [False, False, True, False, True]


def test_two_images_never_share_state_and_the_text_before_them_is_reused(up, start, engine, model, tmp_path):
    flags = ("--mmproj", tiny_adapters.projector(tmp_path / "projector.gguf"))
    mesh, bare = up(*flags, slots=1), start(BareEngine(engine, model, tmp_path, *flags)).ready()

    def about(colour):
        parts = [tiny_adapters.image(colour), {"type": "text", "text": text(2, 5)}]
        return [system(1, 100), {"role": "user", "content": parts}]

    red, blue = about((255, 0, 0)), about((0, 0, 255))
    replies = [mesh.chat(messages, **WITH_LOGPROBS) for messages in (red, blue, blue)]
    assert all(map(matches_cold_run, replies, (red, blue, blue), [bare] * 3, strict=True))
    assert not matches_cold_run(replies[1], red, bare)
    assert 300 < reused(replies[1]) < reused(replies[2]) - 16

    url = red[1]["content"][0]["image_url"]["url"]
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    options, expected = {"temperature": 0}, replies[0]["choices"][0]["message"]["content"]
    turn = {"role": "user", "content": [block, red[1]["content"][1]]}
    message = mesh.post("/v1/messages", system=red[0]["content"], messages=[turn], max_tokens=4, **options)
    turn["content"] = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": text(2, 5)}]
    response = mesh.post("/v1/responses", instructions=red[0]["content"], input=[turn], max_output_tokens=4, **options)
    assert message["content"][0]["text"] == response["output"][0]["content"][0]["text"] == expected

    after_restart = mesh.restart().chat(red, **WITH_LOGPROBS)
    assert matches_cold_run(after_restart, red, bare)
    # b9222 refuses to save while it has a projector.
    assert (reused(after_restart) > 300) == bool(mesh.workers()[0]["storage"])


@pytest.mark.skipif(not os.environ.get("KVMESH_LLAMA_SERVER"), reason="needs a second build in KVMESH_LLAMA_SERVER")
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "deepseek2", "qwen2vl"])
def test_a_store_goes_from_b9222_to_a_newer_build_and_back(up, start, engine, tmp_path, architecture):
    model, old = tiny_model(architecture), programs.install("llama-server", "llama.cpp 9222 cpu*")
    bare = start(BareEngine(engine, model, tmp_path)).ready()
    ledger, messages = Ledger(bare), []
    for number, program in enumerate((old, engine, old)):
        mesh = up(model=model, llama_server=program)
        messages.append(user(number, 150))
        assert matches_cold_run(ledger.turn(mesh, messages, spare=48), messages[:-1], bare)
        mesh.stop()
