"""Several workers as one cache: placement, transfer, shared prefills and drain."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.conversations import WITH_LOGPROBS, computed, events, matches_cold_run, reused, system, user
from harness.fleet import SlowLink, worker_id
from harness.processes import KVMESH, Process, eventually, flags, free_port, send_and_hold
from kvmesh.v1 import worker_pb2 as pb
from tiny_models import tiny_model

ENDLESS = {"max_tokens": 15_000}


def two_workers(fleet, **options):
    for _ in range(2):
        fleet.add_worker(**options)
    return fleet.add_router().ready()


def order(router, worker, action):
    response = router.http.post(f"/admin/workers/{worker_id(worker)}/{action}")
    assert response.status_code == 200, response.text
    return response.json()["state"]


def last_served(fleet, count):
    eventually(lambda: len(fleet.served()) >= count)
    return max(fleet.served(), key=lambda record: record["timestamp"])


@pytest.mark.parametrize("how", [pytest.param("drain", marks=pytest.mark.slow), "SIGTERM"])
def test_conversations_follow_a_worker_that_leaves(fleet, ledger, bare, how):
    first, second = fleet.add_worker(), fleet.add_worker()
    router = fleet.add_router().ready()
    assert order(router, second, "drain") == "drained"
    conversations = [[system("shared", 150), user(number, words)] for number, words in enumerate([10, 100, 300, 40])]
    conversations.append([user("shorter than a chunk")])
    for messages in conversations:
        ledger.turn(router, messages)
    assert order(router, second, "resume") == "ready"

    if how == "drain":
        assert order(router, first, "drain") == "drained"
        first.popen.kill()
    else:
        assert first.stop() == 0
    for messages in conversations:
        messages.append(user("next"))
        assert matches_cold_run(ledger.turn(router, messages), messages[:-1], bare)


def test_drain_lets_a_running_request_finish(fleet):
    worker = fleet.add_worker()
    router = fleet.add_router().ready()
    with ThreadPoolExecutor() as pool, router.stream([user(1)], max_tokens=1500) as response:
        draining = pool.submit(order, router, worker, "drain")
        *_, last, done = events(response)
        assert (last["timings"]["predicted_n"], done, draining.result()) == (1500, "[DONE]", "drained")
    assert router.http.post("/v1/chat/completions", json={"messages": [user(1)]}).status_code == 503
    assert router.http.get("/health").status_code == 503
    order(router, worker, "resume")
    assert reused(router.chat([user(1)])) > 50


@pytest.mark.slow
def test_when_the_whole_fleet_stops_workers_only_save(up, ledger):
    mesh, messages = up(workers=2), [user(1, 200)]
    ledger.turn(mesh, messages)
    mesh.stop()
    assert len({file.parent for file in mesh.chunk_files()}) == 1
    ledger.turn(mesh.start().ready(), [*messages, user(2)])


def test_a_conversation_moves_to_an_idle_worker_rather_than_wait(fleet, ledger, bare):
    first, second = fleet.add_worker(slots=1), fleet.add_worker(slots=1)
    router, messages = fleet.add_router().ready(), [user(1, 1000)]
    order(router, second, "drain")
    ledger.turn(router, messages)
    with router.stream([user("blocker")], **ENDLESS):
        order(router, second, "resume")
        messages.append(user(2))
        assert matches_cold_run(ledger.turn(router, messages), messages[:-1], bare)
        record = last_served(fleet, 2)
    assert (record["worker"], record["source"]) == (worker_id(second), "peer")
    # It keeps what it fetched.
    first.popen.kill()
    second.stop()
    second.start()
    ledger.turn(router, [*messages, user(3)])


def test_a_turn_goes_back_to_its_idle_worker_and_a_branch_is_placed_afresh(fleet, ledger):
    router = two_workers(fleet, slots=1)
    conversations = [[user(number, 60)] for number in range(3)]

    def turn(messages, **limits):
        eventually(lambda: not router.busy_slots())
        ledger.turn(router, messages, **limits)
        return router.http.get("/admin/requests?limit=1").json()["requests"][0]

    homes = [turn(messages)["worker"] for messages in conversations]
    first = next(at for at, home in enumerate(homes) if home in homes[at + 1 :])
    record = turn([*conversations[first], user("next")])
    assert (record["worker"], record["source"]) == (homes[first], "store")
    assert "was idle" in record["placement"]
    # It shares less than a chunk, which is hardly worth fetching.
    assert "was expected to take" in turn([*conversations[first], user("branch")], spare=None)["placement"]
    regenerated = turn([*conversations[first], user("next")], spare=None)
    assert regenerated["worker"] == homes[first]
    assert "the previous turn" in regenerated["placement"]


def test_a_conversation_that_outgrows_its_worker_moves_to_a_longer_context(fleet, ledger):
    fleet.add_worker(ctx=1024)
    roomy, messages = fleet.add_worker(), [user(1, 270)]
    order(router := fleet.add_router().ready(), roomy, "drain")
    ledger.turn(router, messages)
    order(router, roomy, "resume")
    assert ledger.turn(router, [*messages, user(2, 80)])["usage"]["prompt_tokens"] > 1024


def test_state_that_exists_only_in_a_peers_slot_is_fetched(fleet, ledger):
    fleet.add_worker()
    second = fleet.add_worker()
    router, messages = fleet.add_router().ready(), [user(1, 100)]
    order(router, second, "drain")
    # While the engine is busy, a short conversation is not worth saving.
    with router.stream([user("blocker")], **ENDLESS):
        ledger.turn(router, messages)
        order(router, second, "resume")
        messages.append(user(2))
        heir = next(worker for worker in router.workers() if worker["id"] == worker_id(second))
        body = json.dumps({"messages": messages, "max_tokens": 1}).encode()
        outcome = router.call(heir, "Generate", pb.GenerateRequest(body=body))[-1].outcome
    assert outcome.source == "peer"
    assert outcome.prompt_tokens - outcome.reused_tokens == ledger.new_tokens(ledger.bare.tokens(messages))


@pytest.mark.slow
def test_on_a_slow_link_the_worker_computes_instead_of_fetching(fleet, ledger, bare):
    port = free_port()
    link = SlowLink(port, bytes_a_second=100_000)
    fleet.add_worker(slots=1, port=port, advertise=f"127.0.0.1:{link.port}", grace=0)
    near = fleet.add_worker(slots=1)
    router, conversations = fleet.add_router().ready(), [[user(number, 1000)] for number in range(2)]
    order(router, near, "drain")
    for messages in conversations:
        ledger.turn(router, messages)
    order(router, fleet.workers[0], "drain")
    order(router, near, "resume")
    for messages in conversations:
        messages.append(user("next"))
        reply = ledger.turn(router, messages, spare=None)
        assert reused(reply) < 600
        assert matches_cold_run(reply, messages[:-1], bare)
    # The first transfer measured the link, so the second was not begun.
    assert [record["event"] for record in near.records()].count("gave up a transfer") == 1
    link.close()


@pytest.mark.parametrize("routers", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_simultaneous_requests_compute_their_common_prefix_once(fleet, ledger, bare, routers):
    routers = [two_workers(fleet), *(fleet.add_router().ready() for _ in range(routers - 1))]
    for attempt in range(3):
        prompts = [[system(attempt, 1200), user((attempt, number), 10)] for number in range(4)]
        with ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(routers[n % len(routers)].chat, p, **WITH_LOGPROBS) for n, p in enumerate(prompts)]
            replies = [call.result() for call in calls]
        unique = ledger.unique_tokens(map(bare.tokens, prompts))
        assert unique - 20 <= sum(map(computed, replies)) <= 1.15 * unique
    assert all(matches_cold_run(reply, prompt, bare) for reply, prompt in zip(replies, prompts, strict=True))


@pytest.mark.parametrize("fate", ["is cancelled", "loses its worker"])
@pytest.mark.slow
def test_those_who_wait_for_a_prefix_carry_on_when_the_first(fleet, fate):
    router, prefix = two_workers(fleet, slots=1), system(1, 4000)
    with ThreadPoolExecutor() as pool, send_and_hold(router, messages=[prefix, user("leader")], max_tokens=1) as leader:
        leading = eventually(lambda: [worker for worker in router.workers() if worker["busy_slots"]])[0]
        followers = [pool.submit(router.chat, [prefix, user(number)]) for number in range(2)]
        eventually(lambda: sum(worker["queued"] for worker in router.workers()) == 2 or followers[0].done())
        if fate == "is cancelled":
            leader.close()
        else:
            os.kill(leading["pid"], signal.SIGKILL)
        assert all(follower.result()["choices"] for follower in followers)


@pytest.mark.slow
def test_two_routers_and_32_clients_get_cold_answers_and_keep_both_workers_busy(fleet, bare):
    for _ in range(2):
        fleet.add_worker()
    routers = [fleet.add_router(), fleet.add_router(fleet.add_indexer())]
    for router in routers:
        router.ready()

    def converse(client):
        messages, turns = [system(client % 4, 100)], []
        for number in range(3):
            messages = [*messages, user((client, number), 30)]
            turns.append((routers[(client + number) % 2].chat(messages, max_tokens=48, **WITH_LOGPROBS), messages))
            messages = [*messages, turns[-1][0]["choices"][0]["message"]]
        return turns

    samples = []
    with ThreadPoolExecutor(32) as pool:
        clients = [pool.submit(converse, client) for client in range(32)]
        while not all(client.done() for client in clients):
            samples.append(
                [(worker["busy_slots"] + worker["queued"], worker["queued"]) for worker in routers[0].workers()]
            )
            time.sleep(0.02)
    assert all(matches_cold_run(reply, messages, bare) for client in clients for reply, messages in client.result())
    waiting = [sample for sample in samples if any(queued for _, queued in sample)]
    # A worker is without work only for as long as a request is on its way over.
    assert sum(any(load == 0 for load, _ in sample) for sample in waiting) <= 0.1 * len(waiting) > 0


def test_a_queued_request_moves_to_a_slot_that_comes_free_elsewhere(fleet):
    router = two_workers(fleet, slots=1)
    blockers = {}
    for number in range(2):
        connection = send_and_hold(router, messages=[user(number)], **ENDLESS)
        busy = eventually(
            lambda: {worker["id"] for worker in router.workers() if worker["busy_slots"]} - blockers.keys()
        )
        blockers[busy.pop()] = connection
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(router.chat, [user("waiting")])
        (queue,) = eventually(lambda: [worker["id"] for worker in router.workers() if worker["queued"]])
        (other,) = blockers.keys() - {queue}
        blockers[other].close()
        assert waiting.result()["choices"]
    assert last_served(fleet, 1)["worker"] == other
    blockers[queue].close()


def test_several_models_are_chosen_by_name(fleet, bare):
    fleet.add_worker(alias="first")
    second = fleet.add_worker(alias="second", model=tiny_model(seed=1))
    router, messages = fleet.add_router(queue_timeout=1).ready(), [user(1)]
    assert [model["id"] for model in router.http.get("/v1/models").json()["data"]] == ["first", "second"]
    replies = {name: router.chat(messages, model=name, **WITH_LOGPROBS) for name in ("first", "second")}
    assert [matches_cold_run(reply, messages, bare) for reply in replies.values()] == [True, False]

    unknown = router.http.post("/v1/chat/completions", json={"model": "third", "messages": messages})
    assert unknown.status_code == 404
    assert "first, second" in unknown.json()["error"]["message"]
    second.stop()
    assert router.http.post("/v1/chat/completions", json={"model": "second", "messages": messages}).status_code == 503


def test_a_second_machine_joins_kvmesh_up_with_one_command(up, start, small, tmp_path, ledger):
    port = free_port()
    mesh, messages = up(fleet_host="127.0.0.1", indexer_port=port), [user(1, 200)]
    ledger.turn(mesh, messages)
    (first,) = mesh.workers()
    options = {"indexer": f"127.0.0.1:{port}", "advertise": f"localhost:{free_port()}", "model": small["model"]}
    options |= {
        "token_file": mesh.data_dir / "token",
        "data_dir": tmp_path / "second",
        "llama_server": small["llama_server"],
    }
    start(Process([*KVMESH, "worker", *flags(**options, ctx=2048, threads=1)], tmp_path / "second.log"))
    eventually(lambda: len(mesh.ready_workers()) == 2)
    assert mesh.http.post(f"/admin/workers/{first['id']}/drain").status_code == 200
    ledger.turn(mesh, [*messages, user(2)])
