"""What happens when parts of a fleet die, hang or cannot be trusted."""

import os
import signal
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
import trustme
from redis import Redis

from harness.conversations import WITH_LOGPROBS, events, matches_cold_run, user
from harness.fleet import worker_id
from harness.processes import KVMESH, eventually, free_port, send_and_hold, wrapper
from kvmesh.v1 import indexer_pb2, indexer_pb2_grpc
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker.store.chunk import Chunk


def busy_worker(router):
    return eventually(lambda: [worker for worker in router.workers() if worker["busy_slots"]])[0]


@pytest.mark.parametrize("victim", ["engine_pid", pytest.param("pid", marks=pytest.mark.slow)])
def test_a_death_is_unseen_before_the_first_byte_and_an_error_after_it(fleet, bare, victim):
    for _ in range(2):
        fleet.add_worker()
    router = fleet.add_router().ready()
    with ThreadPoolExecutor() as pool:
        messages = [user(1)]
        unanswered = pool.submit(router.chat, messages, max_tokens=1500, **WITH_LOGPROBS)
        os.kill(busy_worker(router)[victim], signal.SIGKILL)
        assert matches_cold_run(unanswered.result(), messages, bare)
    eventually(lambda: not any(worker["busy_slots"] for worker in router.ready_workers()))

    with router.stream([user(2)], max_tokens=15_000) as response:
        os.kill(eventually(lambda: [w for w in router.ready_workers() if w["busy_slots"]])[0][victim], signal.SIGKILL)
        *chunks, last = events(response)
    assert last["error"]["code"] == 502
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)], ids=["dead", "hung"]
)
def test_an_engine_is_restarted_and_its_stored_state_used_again(up, ledger, how):
    mesh, messages = up(), [user(1, 200)]
    ledger.turn(mesh, messages)
    (before,) = mesh.workers()
    mesh.call(before, "SaveSlot", pb.SaveSlotRequest(slot=0))
    os.kill(before["engine_pid"], how)
    ledger.turn(mesh, [*messages, user(2)])
    (after,) = mesh.workers()
    assert (after["pid"], after["engine_pid"] != before["engine_pid"]) == (before["pid"], True)


def test_a_worker_whose_engine_cannot_start_still_serves_its_chunks(fleet, engine, tmp_path, ledger):
    script = wrapper(tmp_path, f'exec "{engine}" "$@"')
    first, messages = fleet.add_worker(llama_server=script), [user(1, 600)]
    router = fleet.add_router().ready()
    ledger.turn(router, messages)
    (holder,) = router.workers()
    router.call(holder, "SaveSlot", pb.SaveSlotRequest(slot=0))
    wrapper(tmp_path, "echo out of memory", "exit 1")
    os.kill(holder["engine_pid"], signal.SIGKILL)
    fleet.add_worker()

    ledger.turn(router, [*messages, user(2)])
    assert "out of memory" in first.log.read_text()


def test_a_frozen_worker_does_not_hang_its_stream(fleet):
    worker = fleet.add_worker()
    router = fleet.add_router().ready()
    with router.stream([user(1)], max_tokens=15_000) as response:
        worker.popen.send_signal(signal.SIGSTOP)
        try:
            *_, last = events(response)
        finally:
            worker.popen.send_signal(signal.SIGCONT)
    assert last["error"]["code"] == 502
    assert router.chat([user(2)])["choices"]


def test_a_peers_damaged_chunk_is_not_taken(fleet, ledger, bare):
    first, messages = fleet.add_worker(), [user(1, 600)]
    router = fleet.add_router().ready()
    ledger.turn(router, messages)
    router.http.post(f"/admin/workers/{worker_id(first)}/drain")
    (file,) = (
        file for file in first.folder.glob("chunks-v1/*.chunk") if Chunk.from_header(file.read_bytes()).start == 1024
    )
    file.write_bytes(file.read_bytes()[:-200] + bytes(200))
    fleet.add_worker()
    eventually(router.ready_workers)

    messages.append(user(2))
    reply = ledger.turn(router, messages, spare=None)
    assert reply["timings"]["cache_n"] == 1024
    assert not file.exists()
    assert matches_cold_run(reply, messages[:-1], bare)


@pytest.mark.parametrize("part", ["redis", pytest.param("indexer", marks=pytest.mark.slow)])
def test_routers_keep_serving_without_the_index_and_workers_publish_again(fleet, ledger, part):
    for _ in range(2):
        fleet.add_worker()
    router, messages = fleet.add_router().ready(), [user(1, 200)]
    ledger.turn(router, messages)
    getattr(fleet, part).stop(signal.SIGKILL)
    for number in range(3):
        # A long turn is placed like a new prompt.
        messages.append(user(number, 300 if number else 20))
        ledger.turn(router, messages)
        assert router.chat([user(("other", number))])["choices"]
    getattr(fleet, part).start()
    with Redis.from_url(fleet.redis.ready().url) as client:
        client.flushall()
        eventually(lambda: len(client.keys("*:lease:*")) == 2 and sum(map(client.scard, client.keys("*}:1:*"))) >= 3)


def test_no_request_waits_for_a_slot_longer_than_the_limit(up):
    mesh = up(slots=1, ctx=65536, queue_timeout=0.5)
    with send_and_hold(mesh, messages=[user(1)], stream=True):
        busy_worker(mesh)
        response = mesh.http.post("/v1/chat/completions", json={"messages": [user(2)]})
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert "waited too long" in response.text


def test_calls_without_the_token_are_refused(fleet):
    fleet.add_worker()
    router = fleet.add_router().ready()
    (worker,) = router.workers()
    router.token = "a guess"
    with grpc.insecure_channel(fleet.indexer.address) as channel:
        for call in (
            lambda: router.call(worker, "FetchChunks", pb.FetchChunksRequest()),
            lambda: router.call(worker, "Drain", pb.DrainRequest()),
            lambda: indexer_pb2_grpc.IndexerStub(channel).ListWorkers(indexer_pb2.ListWorkersRequest()),
        ):
            with pytest.raises(grpc.RpcError) as error:
                call()
            assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("service", ["router", "indexer", "worker"])
def test_a_service_does_not_listen_beyond_loopback_without_a_token(service):
    address = ["--advertise=box.example:50052"] if service == "worker" else ["--host=0.0.0.0"]
    result = subprocess.run(
        [*KVMESH, service, f"--port={free_port()}", *address], capture_output=True, text=True, check=False
    )
    assert result.returncode == 1
    assert "refusing to listen on 0.0.0.0 without a token" in result.stderr


def test_every_link_can_use_tls(fleet_with, tmp_path, ledger):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    files = {name: tmp_path / f"{name}.pem" for name in ("tls_ca", "tls_cert", "tls_key")}
    for blob, file in zip(
        (authority.cert_pem, certificate.cert_chain_pems[0], certificate.private_key_pem), files.values(), strict=True
    ):
        blob.write_to_path(file)
    fleet, messages = fleet_with(**files), [user(1, 200)]
    first = fleet.add_worker()
    router = fleet.add_router()
    context = ssl.create_default_context(cafile=files["tls_ca"])
    router.http = httpx.Client(base_url=router.url.replace("http", "https"), verify=context, timeout=60)
    ledger.turn(router.ready(), messages)
    fleet.add_worker()
    eventually(lambda: len(router.ready_workers()) == 2)
    with pytest.raises(grpc.RpcError):
        router.call(router.workers()[0], "Resume", pb.ResumeRequest())
    first.stop()
    ledger.turn(router, [*messages, user(2)])
