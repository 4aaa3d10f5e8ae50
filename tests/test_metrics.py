"""What programs that watch a fleet get: metrics, health, the pool's status and traces."""

import json
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from harness.conversations import events, system, user
from harness.processes import Up, eventually
from kvmesh import traces

ROOT = Path(__file__).parent.parent
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def collector():
    """Takes OTLP over HTTP, and keeps each span with its service's name."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            batch = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            for each in batch.resource_spans:
                [service] = [pair.value.string_value for pair in each.resource.attributes if pair.key == "service.name"]
                server.spans += [(service, span) for scope in each.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def mesh(collector, start_for_module, small, tmp_path_factory):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "OTEL_BSP_SCHEDULE_DELAY": "200"}
    return start_for_module(Up(tmp_path_factory.mktemp("metrics"), "--metrics", env=env, workers=2, **small)).ready()


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def total(found, name, **labels):
    return sum(sample.value for sample in found if sample.name == name and labels.items() <= sample.labels.items())


def engines_samples(mesh):
    found = []
    for worker in mesh.workers():
        words = psutil.Process(worker["engine_pid"]).cmdline()
        with httpx.Client(transport=httpx.HTTPTransport(uds=words[words.index("--host") + 1])) as client:
            client.base_url = "http://engine"
            found += samples(client)
    return found


def test_token_counts_agree_with_the_engines_own(mesh):
    before, replies = samples(mesh.http) + engines_samples(mesh), []
    for question in range(4):
        messages = [system("counted", 100), user(question)]
        replies.append(mesh.chat(messages, max_tokens=8)["timings"])
        with mesh.stream([*messages, {"role": "assistant", "content": "so"}, user("on")], max_tokens=5) as response:
            replies.append(list(events(response))[-2]["timings"])
    after = samples(mesh.http) + engines_samples(mesh)

    def grown(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    reused, prompt = grown("kvmesh_reused_tokens_total"), grown("kvmesh_prompt_tokens_total")
    assert reused == sum(reply["cache_n"] for reply in replies) > 0
    assert prompt - reused == sum(reply["prompt_n"] for reply in replies) == grown("llamacpp:prompt_tokens_total")
    assert grown("kvmesh_generated_tokens_total") == sum(reply["predicted_n"] for reply in replies) == 52
    assert grown("kvmesh_requests_total") == grown("kvmesh_first_token_seconds_count") == 8
    # A busy machine can add one that was cheaper to compute than to fetch.
    assert grown("kvmesh_misses_total", reason="new") == 1


def test_no_label_comes_from_a_client_and_the_dashboard_and_docs_name_the_metrics_that_exist(mesh):
    mesh.chat([user("labels", 40)], model="zebrafinch")
    mesh.http.post("/v1/chat/completions", json={"model": "zebrafinch"})
    mesh.http.post("/zebrafinch")
    found = samples(mesh.http)
    assert "zebrafinch" not in str(found)
    assert total(found, "kvmesh_requests_total", status="400") == 1
    assert (total(found, "kvmesh_up"), total(found, "kvmesh_worker_slots")) == (3, 4)
    labels = {sample.name: set(sample.labels) for sample in found}
    panels = json.loads((ROOT / "deploy/grafana/kvmesh.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        asked = " ".join(re.findall(r"by \((.*?)\)", target["expr"]) + re.findall(r"{{(.*?)}}", str(target)))
        names = re.findall(r"kvmesh_\w+", target["expr"])
        assert names
        assert all(set(re.findall(r"\w+", asked)) <= labels[name] for name in names), target
    documented = set(re.findall(r"`(kvmesh_\w+)`", (ROOT / "docs/observability.md").read_text()))
    assert documented == {re.sub(r"_(bucket|count|sum)$", "", name) for name in labels}


def test_health_json_metrics_and_pool_status_have_their_fields(mesh):
    before = mesh.http.get("/metrics?format=json").json()
    with mesh.http.stream("POST", "/chat", json={"message": "Hello", "max_new_tokens": 6}) as response:
        assert "done" in response.read().decode()
    assert mesh.http.post("/chat", json={}).status_code == 422
    eventually(lambda: not mesh.busy_slots())
    pool, after = (
        mesh.http.get(path, headers={"Accept": "application/json"}).json() for path in ("/pool/status", "/metrics")
    )
    assert [after[f"total_{name}"] - before[f"total_{name}"] for name in ("requests", "tokens", "errors")] == [2, 6, 1]
    assert [after[name] for name in ("active_sessions", "n_engines", "engines_ready", "engines_busy")] == [1, 2, 2, 0]
    assert min(after[name] for name in ("avg_tps", "uptime_s", "process_ram_mb", "system_ram_used_pct")) > 0
    assert (pool["n_engines"], pool["sessions"], sorted(each["sessions"] for each in pool["engines"])) == (2, 1, [0, 1])
    expected = [(number, worker["engine_pid"], False, True) for number, worker in enumerate(mesh.workers())]
    assert [(each["id"], each["pid"], each["busy"], each["ready"]) for each in pool["engines"]] == expected
    health = mesh.http.get("/health").json()
    assert [health[name] for name in ("status", "engines_ready", "engines_total", "active_sessions")] == ["ok", 2, 2, 1]
    assert 0 < health["system_ram_used_pct"] < 100
    assert health["uptime_seconds"] >= after["uptime_s"]
    resident = sum(child.memory_info().rss for child in psutil.Process(mesh.popen.pid).children(recursive=True))
    assert resident / 2 < health["process_ram_mb"] * 1e6 < resident * 1.1


def test_a_trace_is_exported_by_all_three_services_as_one_tree(mesh, collector):
    body = {"messages": [{"role": "user", "content": "zebrafinch " * 60}], "max_tokens": 2}
    mesh.http.post("/v1/chat/completions", json=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    expected = {
        ("kvmesh-router", "/v1/chat/completions"),
        ("kvmesh-indexer", "kvmesh.v1.Indexer/Lookup"),
        ("kvmesh-worker", "kvmesh.v1.Worker/Generate"),
        ("kvmesh-worker", "generate"),
    }

    def spans():
        return {(service, span.name): span for service, span in collector.spans if span.trace_id.hex() == TRACE}

    eventually(lambda: expected <= spans().keys())
    found = {name: span for (_, name), span in spans().items()}
    root, served = found["/v1/chat/completions"], found["kvmesh.v1.Worker/Generate"]
    assert root.parent_span_id.hex() == PARENT
    assert served.parent_span_id == found["kvmesh.v1.Indexer/Lookup"].parent_span_id == root.span_id
    assert found["generate"].parent_span_id == served.span_id
    assert {pair.key: pair.value.int_value for pair in root.attributes}["kvmesh.generated_tokens"] == 2
    assert "zebrafinch" not in str(collector.spans)


@pytest.mark.parametrize(
    "header",
    [f"00-{TRACE}-{PARENT}", f"ff-{TRACE}-{PARENT}-01", f"00-{'0' * 32}-{PARENT}-01", f"00-{TRACE}-{PARENT}-01\n"],
)
def test_a_malformed_traceparent_is_not_passed_on(header):
    traces.adopt(header)
    assert traces.traceparent() == ""


def test_without_export_a_trace_reaches_every_log_and_without_redis_health_and_requests_go_on(fleet):
    router = fleet.add_router(workers=1)
    starting = eventually(lambda: router.http.get("/health"))
    assert (starting.status_code, starting.headers["Retry-After"]) == (503, "1")
    assert [starting.json()[name] for name in ("status", "engines_ready", "engines_total")] == ["starting", 0, 1]
    worker = fleet.add_worker()
    router.ready().http.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
    router.chat([user("traced")])
    for process in (router, worker, fleet.indexer):
        eventually(lambda process=process: TRACE in [record.get("trace_id") for record in process.records()])
    assert router.http.get("/admin/stats").json()["requests"] == 1

    fleet.redis.stop(signal.SIGKILL)
    router.chat([user("meanwhile")])
    assert router.http.get("/health").json()["status"] == "ok"
    assert router.http.get("/pool/status").json()["engines"][0]["ready"]
    eventually(lambda: total(samples(router.http), "kvmesh_indexer_redis_up") == 0)
    assert total(samples(router.http), "kvmesh_worker_requests_total", result="served") == 2
    refused = router.http.get("/admin/requests")
    assert (refused.status_code, "Redis" in refused.json()["error"]["message"]) == (503, True)
    fleet.redis.start().ready()
    [kept] = eventually(lambda: router.http.get("/admin/requests").json().get("requests"))
    assert kept["miss"]["reason"] == "new"
