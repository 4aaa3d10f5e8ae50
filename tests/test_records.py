"""The record of each request: what it says, who sees it, and how long it is kept."""

import socket
import time

import grpc
import pytest

from harness.conversations import computed, events, reused, system, user
from harness.fleet import TOKEN
from harness.processes import Up, eventually, send_and_hold
from kvmesh.client import AsyncClient, Client
from kvmesh.v1 import inference_pb2, records_pb2
from kvmesh.v1.inference_pb2_grpc import InferenceStub
from kvmesh.v1.records_pb2_grpc import RecordsStub


@pytest.fixture(scope="module")
def mesh(start_for_module, small, tmp_path_factory):
    return start_for_module(Up(tmp_path_factory.mktemp("records"), **small | {"slots": 1})).ready()


def newest(server, limit=1):
    return server.http.get("/admin/requests", params={"limit": limit}).json()["requests"]


def test_a_record_is_there_at_once_and_agrees_with_the_reply(mesh):
    messages = [system("agrees", 100), user("agrees")]
    for source in ("none", "slot"):
        body = {"model": "any name", "messages": messages, "max_tokens": 5, "cache_salt": "agrees"}
        response = mesh.http.post("/v1/chat/completions", json=body)
        [record], reply, [worker] = newest(mesh), response.json(), mesh.workers()
        assert record["id"] == response.headers["x-request-id"]
        assert record["source"] == response.headers["x-kvmesh-source"] == source
        assert (record["route"], record["status"]) == ("/v1/chat/completions", 200)
        assert (record["worker"], record["model"]) == (worker["id"], worker["model"])
        assert record["prompt_tokens"] == computed(reply) + reused(reply)
        assert (record["reused_tokens"], record["generated_tokens"]) == (reused(reply), 5)
        assert 0 < record["first_token_seconds"] < record["total_seconds"]
        assert 0 < sum(record["seconds"].values()) <= record["total_seconds"]
        assert (record["saved_seconds"] > 0) == (source == "slot")
        assert ("previous turn" if source == "slot" else "only worker") in record["placement"]
        assert mesh.http.get(f"/admin/requests/{record['id']}").json() == record
        messages += [reply["choices"][0]["message"], user("more")]


def test_a_stream_names_its_source_in_a_header(mesh):
    first, second = [system("one", 150), user(1)], [system("two", 150), user(2)]
    for messages, source in ((first, "none"), (second, "slot"), (first, "store")):
        with mesh.stream(messages, max_tokens=3, cache_salt="streams") as response:
            assert list(events(response))[-1] == "[DONE]"
        assert response.headers["x-kvmesh-source"] == newest(mesh)[0]["source"] == source


def test_several_choices_make_one_record_that_counts_as_usage_does(mesh):
    usage, [record] = mesh.chat([user("choices", 40)], n=3)["usage"], newest(mesh)
    assert (record["prompt_tokens"], record["generated_tokens"]) == (usage["prompt_tokens"], 12)


def test_a_reply_that_a_stop_sequence_ends_is_no_failure(mesh):
    body = {"messages": [user("stop", 40)], "max_tokens": 500, "stop_sequences": [" "], "temperature": 0}
    reply, [record] = mesh.post("/v1/messages", **body), newest(mesh)
    assert (reply["stop_reason"], record["status"]) == ("stop_sequence", 200)
    assert record["prompt_tokens"] == reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"]
    assert record["generated_tokens"] >= reply["usage"]["output_tokens"] > 0


def test_failed_and_abandoned_requests_have_records(mesh):
    assert mesh.http.post("/v1/messages", content=b"{").status_code == 400
    assert mesh.http.post("/v1/completions", json={"prompt": [5] * 5000, "stream": True}).status_code == 400
    overflow, unreadable = newest(mesh, 2)
    assert (unreadable["status"], unreadable["worker"], unreadable["first_token_seconds"]) == (400, None, None)
    assert (overflow["status"], overflow["source"], overflow["miss"]) == (400, "none", None)
    with send_and_hold(mesh, messages=[user("leaves")], max_tokens=4000, ignore_eos=True, stream=True) as connection:
        connection.recv(1)
    eventually(lambda: newest(mesh)[0]["status"] == 499)
    assert newest(mesh)[0]["prompt_tokens"] > 0


def test_a_miss_is_explained_only_once_no_request_waits_for_its_first_token(mesh):
    def writes():
        """Of the record to Redis. Reading it through the router would hurry its explanation."""
        return sum(file.read_bytes().count(b"patient-id") for file in mesh.data_dir.glob("redis/**/*.aof"))

    with socket.create_connection(("127.0.0.1", mesh.http.base_url.port)) as unfinished:
        unfinished.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        body = {"messages": [user("patient", 40)], "max_tokens": 1}
        mesh.http.post("/v1/chat/completions", json=body, headers={"x-request-id": "patient-id"})
        eventually(writes)
        time.sleep(0.6)
        assert writes() == 1
    eventually(lambda: writes() == 2)


@pytest.mark.parametrize("limit", ["0", "-1", "ten", "1.5", "9" * 5000])
def test_a_bad_limit_is_named(mesh, limit):
    response = mesh.http.get("/admin/requests", params={"limit": limit})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "limit")


async def test_grpc_requests_are_recorded_and_records_are_served_over_grpc(mesh):
    address = f"127.0.0.1:{mesh.grpc_port}"
    with grpc.insecure_channel(address) as channel, Client(address) as admin:
        request = inference_pb2.CompleteRequest(prompt="over", sampling={"max_tokens": 2})
        before = admin.stats()
        reply, call = InferenceStub(channel).Complete.with_call(request, metadata=[("x-request-id", "mine")])
        [record] = admin.requests(1)
        assert record == admin.request("mine")
        assert (record.route, record.status) == ("/kvmesh.v1.Inference/Complete", 200)
        assert dict(call.trailing_metadata())["x-kvmesh-source"] == record.source
        with pytest.raises(grpc.RpcError) as failure:
            admin.request("nobody's")
        assert failure.value.code() == grpc.StatusCode.NOT_FOUND
    async with AsyncClient(address) as client:
        assert await client.requests(1) == [await client.request("mine")] == [record]
        assert (await client.stats()).requests == before.requests + 1
    after = mesh.http.get("/admin/stats").json()
    assert (after["requests"], after["generated_tokens"]) == (before.requests + 1, before.generated_tokens + 2)
    assert after["prompt_tokens"] == before.prompt_tokens + reply.usage.prompt_tokens


def test_the_indexer_keeps_the_newest_records_counts_each_once_and_drops_by_tenant_or_model(fleet):
    def kept(number, **fields):
        record = {"id": str(number), "time": number, "model": "ab"[number % 2], "prompt_tokens": 3, **fields}
        return records_pb2.KeptRecord(key=b"%d" % number, tenant=b"%d" % (number % 5), record=record)

    with grpc.insecure_channel(fleet.indexer.address) as channel:
        stub = RecordsStub(channel)
        options = {"metadata": [("authorization", f"Bearer {TOKEN}")], "wait_for_ready": True, "timeout": 60}
        stub.WriteRecords(records_pb2.WriteRecordsRequest(added=map(kept, range(1200))), **options)
        amended = [kept(0, status=1), kept(1198, status=1)]
        stub.WriteRecords(records_pb2.WriteRecordsRequest(added=[kept(1199)], amended=amended), **options)
        records = [each.record for each in stub.ReadRecords(records_pb2.ReadRecordsRequest(), **options).records]
        assert [record.time for record in records] == list(range(1199, 199, -1))
        assert [record.id for record in records if record.status] == ["1198"]
        assert stub.DropRecords(records_pb2.RecordFilter(tenant=b"3"), **options).dropped == 200
        assert stub.DropRecords(records_pb2.RecordFilter(model="a"), **options).dropped == 400
        assert len(stub.ReadRecords(records_pb2.ReadRecordsRequest(), **options).records) == 400
        totals = stub.ReadTotals(records_pb2.ReadTotalsRequest(), **options)
        assert (totals.requests, totals.prompt_tokens) == (1200, 3600)
