"""`kvmesh up` over `kvmesh engine`, which has all the optional commands."""

from importlib.util import find_spec

import pytest

from harness.processes import Up, eventually
from tiny_safetensors import tiny_safetensors

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs the extra `engine`")


@pytest.fixture(scope="module")
def mesh(start_for_module, redis_program, tmp_path_factory):
    options = {"engine": "subprocess", "model": tiny_safetensors(), "memory_budget": "600kB", "slots": 2, "workers": 2}
    return start_for_module(Up(tmp_path_factory.mktemp("own"), redis_server=redis_program, **options)).ready()


def ask(mesh, messages, **fields):
    """Returns the reply's text, and the worker's record of the request."""
    reply = mesh.chat(messages, **{"max_tokens": 24, **fields})
    record = mesh.http.get("/admin/requests").json()["requests"][0]
    assert record["reused_tokens"] == reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"]["content"], record


def second_turn(mesh, topic):
    messages = [{"role": "user", "content": f"{topic} and the river under the stone bridge. " * 30}]
    text, record = ask(mesh, messages)
    return [*messages, {"role": "assistant", "content": text}, {"role": "user", "content": "go on"}], record


def cold(mesh, messages):
    text, record = ask(mesh, messages, cache_salt="nothing is cached under this")
    assert record["reused_tokens"] < 16
    return text


@pytest.mark.slow
def test_a_conversation_moves_to_another_worker_with_its_state(mesh):
    messages, first = second_turn(mesh, "moving")
    assert mesh.http.post(f"/admin/workers/{first['worker']}/drain").status_code == 200
    text, moved = ask(mesh, messages)
    mesh.http.post(f"/admin/workers/{first['worker']}/resume")
    assert (moved["worker"] != first["worker"], moved["reused_tokens"] >= first["prompt_tokens"]) == (True, True)
    assert text == cold(mesh, messages)


def test_announced_sampling_works_and_a_stop_string_cancels(mesh):
    messages, hot = [{"role": "user", "content": "sample"}], {"temperature": 1.5, "top_p": 0.95, "min_p": 0.001}
    one, again, other = (ask(mesh, messages, seed=seed, **hot)[0] for seed in (1, 1, 2))
    assert one == again != other
    text, stop = ask(mesh, messages, seed=1, max_tokens=8000, stop=one[20:26], **hot)[0], one[20:26]
    assert text == one[: one.index(stop)]
    with mesh.stream(messages, max_tokens=8000) as response:
        next(response.iter_lines())
    eventually(lambda: not mesh.busy_slots())
    assert ask(mesh, messages, seed=1, **hot)[0] == one


def test_the_engines_statistics_reach_the_router(mesh):
    ask(mesh, [{"role": "user", "content": "count"}])
    eventually(lambda: any((worker.get("engine_statistics") or {}).get("layers_routed") for worker in mesh.workers()))


def test_a_conversation_resumes_from_the_store_after_a_restart(mesh):
    messages, first = second_turn(mesh, "restarting")
    text, resumed = ask(mesh.restart(), messages)
    # It may be placed on the other worker, which then reads its peer's store.
    assert resumed["source"] in ("store", "peer")
    assert resumed["reused_tokens"] >= first["prompt_tokens"]
    assert text == cold(mesh, messages)
