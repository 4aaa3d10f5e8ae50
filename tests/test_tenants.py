"""Keys, tenants, CORS and TLS."""

import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import anthropic
import grpc
import httpx
import psutil
import pytest
import trustme

from harness.conversations import reused, text, user
from harness.processes import KVMESH, Up, eventually
from kvmesh.client import Client
from kvmesh.errors import Forbidden, SetupError, Unauthorized
from kvmesh.prefix import Tokens
from kvmesh.trust import Trust
from kvmesh.v1.indexer_pb2 import Holdings, Member
from kvmesh_router.access import Keys
from kvmesh_router.fleet import Link, Sent
from kvmesh_router.task import Scope

CHAT = "/v1/chat/completions"
# What a prompt shares with any earlier one of its own tenant.
TEMPLATE_TOKENS = 8
KEYS_FILE = "# The team\r\nkey-of-ann  team\r\nkey-of-bob\tteam  # on leave\r\n\r\nkey-of-cy\r\n"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def mesh(start_for_module, small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "keys").write_bytes(KEYS_FILE.encode("utf-8-sig"))
    env = {"KVMESH_API_KEY": "key-of-dee key-of-eve", "KVMESH_ADMIN_KEY": "key-of-admin"}
    return start_for_module(
        Up(folder, env=env, keys_file=folder / "keys", **small | {"workers": 2, "slots": 1})
    ).ready()


def ask(mesh, name, messages, **fields):
    body = {"messages": messages, "max_tokens": 2, **fields}
    return mesh.http.post(CHAT, json=body, headers=bearer(f"key-of-{name}")).raise_for_status().json()


def test_another_tenant_or_salt_reuses_nothing_and_the_first_keeps_its_state(mesh):
    messages = [user("shared", 300)]
    whole = ask(mesh, "ann", messages)["usage"]["prompt_tokens"] - 1
    others = [ask(mesh, name, messages) for name in ("cy", "dee", "eve", "admin")]
    assert [reused(reply) for reply in (*others, ask(mesh, "ann", messages, cache_salt="x"))] == [0] * 5
    again = [ask(mesh, name, messages) for name in ("ann", "bob", "cy")]
    assert [reused(reply) for reply in (*again, ask(mesh, "bob", messages, cache_salt="x"))] == [whole] * 4


def test_tenants_that_send_one_prompt_at_once_each_compute_it(mesh):
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda name: ask(mesh, name, [user("at once", 300)]), ("ann", "cy", "dee"))
    assert max(map(reused, replies)) <= TEMPLATE_TOKENS


async def test_a_prompt_on_its_way_to_a_worker_draws_only_its_own_scope_there():
    link, prompt, ours = Link(Member(address="unused"), Trust()), Tokens.of([1, 2, 3]), Scope(b"ours")
    link.sent.append(Sent(ours, prompt))
    scopes = ours, Scope(b"theirs"), Scope(b"ours", b"salted")
    assert [link.facts(scope, prompt, Holdings()).computing for scope in scopes] == [3, 0, 0]
    await link.channel.close()


def test_a_key_is_one_tenant_in_every_dialect_and_over_grpc(mesh):
    messages = [user("everywhere", 200)]
    whole = ask(mesh, "dee", messages)["usage"]["prompt_tokens"] - 1

    def by_messages(key):
        reply = anthropic.Anthropic(base_url=mesh.url, api_key=key).messages.create(
            model="m", max_tokens=1, messages=messages
        )
        return reply.usage.cache_read_input_tokens

    def by_grpc(key):
        with Client(f"127.0.0.1:{mesh.grpc_port}", api_key=key) as client:
            return client.chat(messages=messages, sampling={"max_tokens": 1}).usage.cached_tokens

    assert (by_messages("key-of-dee"), by_grpc("key-of-dee")) == (whole, whole)
    assert max(by_messages("key-of-eve"), by_grpc("key-of-cy")) <= TEMPLATE_TOKENS


@pytest.mark.parametrize("headers", [{}, bearer("team"), bearer(""), {"x-api-key": "key-of-an"}], ids=range(4))
def test_without_a_right_key_only_health_answers(mesh, headers):
    headers = {name: value.strip() for name, value in headers.items()}
    for path in (CHAT, "/v1/messages", "/v1/responses", "/completion", "/tokenize", "/admin/workers/x/drain"):
        assert mesh.http.post(path, json={}, headers=headers).status_code == 401
    for path in ("/v1/models", "/props", "/admin/workers", "/%61dmin/workers"):
        assert mesh.http.get(path, headers=headers).status_code == 401
    assert mesh.http.get("/health", headers=headers).status_code == 200
    refusal = anthropic.types.ErrorResponse.model_validate(mesh.http.post("/v1/messages", headers=headers).json())
    assert refusal.error.type == "authentication_error"


def test_admin_needs_the_admin_key_over_http_and_grpc(mesh):
    assert mesh.http.get("/admin/workers", headers=bearer("key-of-ann")).status_code == 403
    assert len(mesh.http.get("/admin/workers", headers={"x-api-key": "key-of-admin"}).json()["workers"]) == 2

    def status(key, call):
        with Client(f"127.0.0.1:{mesh.grpc_port}", api_key=key) as client, pytest.raises(grpc.RpcError) as error:
            call(client)
        return error.value.code().name

    assert status("key-of-ann", Client.workers) == "PERMISSION_DENIED"
    assert status(mesh.token, Client.workers) == status(None, Client.tokenize) == "UNAUTHENTICATED"
    assert status("key-of-admin", lambda client: client.drain("nobody")) == "NOT_FOUND"


def test_with_a_key_any_name_and_a_placeholder_in_the_other_header_will_do(mesh):
    headers = {"Host": "llm.example.org", **bearer("placeholder"), "x-api-key": "key-of-ann"}
    assert mesh.http.get("/v1/models", headers=headers).status_code == 200


def test_no_key_or_prompt_is_in_a_log_the_index_or_a_command_line(mesh):
    ask(mesh, "ann", [{"role": "user", "content": f"swordfish {text(1, 200)}"}], cache_salt="pepper")
    with socket.create_connection(("127.0.0.1", httpx.URL(mesh.url).port)) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\nx-api-key key-of-ann\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    index = eventually(lambda: b"".join(file.read_bytes() for file in (mesh.data_dir / "redis").rglob("*.aof")))
    commands = [child.cmdline() for child in psutil.Process(mesh.popen.pid).children(recursive=True)]
    for secret in (b"key-of-", b"swordfish", b"pepper"):
        assert secret not in mesh.log.read_bytes() + index + str(commands).encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_keys_file_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "keys").write_bytes(KEYS_FILE.encode(encoding))
    keys = Keys.load((), tmp_path / "keys", None)
    ann, bob, cy = (keys.tenant(bearer(f"key-of-{name}")) for name in ("ann", "bob", "cy"))
    assert ann == bob != cy
    with pytest.raises(Forbidden, match="start kvmesh with --admin-key"):
        keys.check_admin(bearer("key-of-ann"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# nobody\n", "holds no key"),
        ("secret a\nsecret b\n", "line 2: this key already belongs to another tenant"),
        ("team: secret\n", "line 1: expected KEY or KEY TENANT"),
        ("“secret”\n", "line 1: a key must be one word of printable ASCII"),
    ],
)
def test_a_bad_keys_file_is_refused_by_line_and_not_quoted(tmp_path, content, cause):
    (tmp_path / "keys").write_text(content)
    with pytest.raises(SetupError, match=cause) as error:
        Keys.load((), tmp_path / "keys", None)
    assert "secret" not in str(error.value)


def test_an_admin_key_alone_guards_only_admin():
    keys = Keys.load((), None, "boss")
    assert keys.tenant({}) == b""
    with pytest.raises(Unauthorized):
        keys.check_admin({})
    with pytest.raises(SetupError, match="without a key"):
        keys.check_listen("0.0.0.0", allow_keyless=False)
    keys.check_listen("0.0.0.0", allow_keyless=True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["up", "--host=0.0.0.0"], "--allow-keyless"),
        (["router", "--host=0.0.0.0", "--token=t"], "--allow-keyless"),
        (["up", "--api-key="], "--api-key: a key must be one word"),
        (["up", f"--tls-cert={__file__}", f"--tls-key={__file__}"], "not a PEM certificate"),
    ],
)
def test_it_does_not_start_less_protected_than_it_should_be(words, cause):
    result = subprocess.run([*KVMESH, *words], capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, cause in result.stderr) == (1, True)


def test_up_serves_tls_and_lets_only_the_named_origin_in(start, small, tmp_path):
    authority, (pem, ca) = trustme.CA(), (tmp_path / "server.pem", tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    mesh = Up(tmp_path, tls_cert=pem, tls_key=pem, cors_origin="http://localhost:3000/", **small)
    url = mesh.url.replace("http", "https")
    mesh.http = httpx.Client(base_url=url, verify=ssl.create_default_context(cafile=ca), timeout=60)
    start(mesh).ready()
    eventually(lambda: f"curl {url}/v1" in mesh.log.read_text())
    with Client(f"127.0.0.1:{mesh.grpc_port}", ca=ca) as client:
        assert client.tokenize(text="Hello")

    page = {"Origin": "http://localhost:3000"}
    asked = mesh.http.options(CHAT, headers=page | {"Access-Control-Request-Headers": "content-type"})
    assert (asked.status_code, asked.headers["Access-Control-Allow-Headers"]) == (204, "content-type")
    stream = mesh.http.post(CHAT, json={"messages": [user(1)], "max_tokens": 1, "stream": True}, headers=page)
    assert (stream.status_code, stream.headers["Access-Control-Allow-Origin"]) == (200, page["Origin"])
    other = mesh.http.options(CHAT, headers={"Origin": "http://localhost:3001"})
    assert (other.status_code, "Access-Control-Allow-Origin" in other.headers) == (403, False)
