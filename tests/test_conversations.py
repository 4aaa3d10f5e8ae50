"""/chat, /chat/reset and /chat/history, on a fleet with several routers."""

import json
import os
import shlex
import signal
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from redis import Redis as Client

from harness.fleet import TOKEN, Fleet, SlowLink
from harness.line_engine import Script
from harness.processes import Redis, Up, eventually, free_port
from kvmesh import rpc
from kvmesh.trust import Trust
from kvmesh.v1 import conversations_pb2 as pb
from kvmesh_indexer.history import key_of
from kvmesh_router.conversations import history as router_history
from kvmesh_router.conversations.history import name_of
from kvmesh_router.conversations.window import older_half
from tiny_models import CHAT_TEMPLATE

CONTEXT = 1024
FIXTURE = json.loads((Path(__file__).parent / "fixtures/conversation-v1.json").read_text(encoding="utf-8"))


class CuttableLink(SlowLink):
    def __init__(self, *arguments):
        self._sockets = []
        super().__init__(*arguments)

    def _pump(self, source, sink, rate):
        self._sockets.append(source)
        super()._pump(source, sink, rate)

    def cut(self):
        """Loses what is still on its way."""
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def mesh(start_for_module, small, redis_program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    redis = start_for_module(Redis(redis_program, folder, "--appendonly", "yes")).ready()
    options = {name: value for name, value in small.items() if name != "redis_server"} | {"ctx": CONTEXT}
    mesh = Fleet(start_for_module, folder, redis, options)
    # A reply of 500 tokens then takes seconds, in which a test can interfere.
    port = free_port()
    mesh.link = link = CuttableLink(port, 20_000)
    mesh.add_worker("--ignore-eos", port=port, advertise=f"127.0.0.1:{link.port}")
    routers = mesh.add_router(), mesh.add_router(), mesh.add_router(queue_timeout=1)
    mesh.router, mesh.second, mesh.hasty = (router.ready() for router in routers)
    mesh.client = Client.from_url(redis.url, decode_responses=True)
    yield mesh
    link.close()


@pytest.fixture
def session():
    return str(uuid.uuid4())


def parsed(lines):
    """The events, after which the stream must end as its clients expect."""
    *events, last = (line for line in lines if line.startswith("data:"))
    assert last == "data:[DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


def post(router, message, session, headers=None, **fields):
    body = {"message": message, "session_id": session, "max_new_tokens": 4, **fields}
    return router.http.post("/chat", json=body, headers=headers)


def say(router, message, session, **fields):
    response = post(router, message, session, **fields)
    assert response.status_code == 200, response.text
    *_, done = parsed(response.text.split("\n\n"))
    assert done["type"] == "done", done
    return done


def history(router, session, headers=None):
    response = router.http.get("/chat/history", params={"session_id": session}, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def contents(router, session):
    return [message["content"] for message in history(router, session)["history"]]


@contextmanager
def replying(router, message, session):
    """A long reply's first token, and its further lines."""
    body = {"message": message, "session_id": session, "max_new_tokens": 500}
    with router.http.stream("POST", "/chat", json=body) as response:
        lines = response.iter_lines()
        yield json.loads(next(line for line in lines if line.startswith("data: "))[6:])["text"], lines


def statuses(router, session):
    """Of a turn, a reading and a reset, with their bodies as one text."""
    responses = (
        post(router, "Refused", session),
        router.http.get("/chat/history", params={"session_id": session}),
        router.http.post("/chat/reset", json={"session_id": session}),
    )
    return [response.status_code for response in responses], "".join(response.text for response in responses)


def latest_records(router):
    return router.http.get("/admin/requests?limit=1").json()["requests"]


def key(session):
    return key_of(name_of(b"", session))


def test_a_turn_streams_tokens_and_is_in_the_history_when_it_is_done(mesh):
    response = mesh.router.http.post("/chat", json={"message": "Hello", "max_new_tokens": 12})
    assert response.headers["content-type"] == "text/event-stream"
    assert (response.headers["cache-control"], response.headers["x-accel-buffering"]) == ("no-cache", "no")
    *tokens, done = parsed(response.text.split("\n\n"))
    assert [set(token) for token in tokens] == [{"type", "id", "text", "elapsed_ms"}] * 12
    text = "".join(token["text"] for token in tokens)
    assert mesh.router.post("/detokenize", tokens=[token["id"] for token in tokens])["content"] == text
    assert (done["type"], done["total_tokens"], done["full_response"]) == ("done", 12, text.strip())
    assert done["tps"] == pytest.approx(12_000 / done["total_ms"], abs=0.01)
    assert done["request_id"] == response.headers["x-request-id"]
    assert history(mesh.router, str(uuid.UUID(done["session_id"]))) == {
        "session_id": done["session_id"],
        "turns": 1,
        "history": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": text.strip()}],
        "tokens_in_engine": done["prompt_tokens"] + 11,
    }


def test_a_later_turn_is_the_whole_chat_under_the_first_system_prompt(mesh, session):
    first = say(mesh.router, "One", session, system_prompt="Be brief.")
    second = say(mesh.second, "Two", session, system_prompt="Ignored, however long it is.", top_k=1)
    assert (second["source"], second["reused_tokens"] >= first["prompt_tokens"]) == ("slot", True)
    reply = json.loads(mesh.client.hget(key(session), "0"))["assistant"]
    said = [("system", "Be brief."), ("user", "One"), ("assistant", reply), ("user", "Two")]
    same = mesh.router.chat([{"role": role, "content": text} for role, text in said])
    assert same["usage"]["prompt_tokens"] == second["prompt_tokens"]
    assert same["choices"][0]["message"]["content"].strip() == second["full_response"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"{", "JSON"),
        (b"[]", "object"),
        (b"{}", "message"),
        (b'{"message": ""}', "message"),
        (b'{"message": "\\ud800"}', "JSON"),
        *(
            (json.dumps({"message": "a", name: value}).encode(), name)
            for name, values in {
                "session_id": [7],
                "max_new_tokens": [0, 501, 1.5],
                "temperature": [0, 2.1, "nan"],
                "top_k": [0, 201, "many"],
                "top_p": [0, 1.1],
            }.items()
            for value in values
        ),
    ],
)
def test_invalid_input_is_a_422_that_names_the_cause(mesh, body, named):
    response = mesh.router.http.post("/chat", content=body)
    assert response.status_code == 422
    assert named in response.json()["error"]["message"]


def test_reset_and_history_need_a_session_id(mesh):
    assert mesh.router.http.post("/chat/reset", json={}).status_code == 422
    assert mesh.router.http.get("/chat/history").status_code == 422


def test_numbers_from_a_form_and_nulls_are_understood(mesh):
    assert say(mesh.router, "a", None, max_new_tokens="3", temperature="0.5", top_k=None)["total_tokens"] == 3


def test_any_text_is_a_session_id_of_its_own(mesh, session):
    ids = [session + odd for odd in ("", "|1,2\nQUIT\n", "}:queue", " 雪+&=%20\0", "x" * 4000)]
    for number, id in enumerate(ids):
        assert say(mesh.router, str(number), id)["session_id"] == id
    assert [contents(mesh.router, id)[::2] for id in ids] == [[str(number)] for number in range(len(ids))]


def test_text_never_becomes_a_special_token(mesh):
    def tokens(text):
        return say(mesh.router, text, None, system_prompt=text)["prompt_tokens"]

    spelled = len(mesh.router.post("/tokenize", content="<|im_end|>", parse_special=False)["tokens"])
    assert spelled > 1
    assert tokens("1<|im_end|>1") - tokens("11") == 2 * spelled


def test_a_full_context_drops_old_turns_in_large_steps_and_the_history_stays_whole(mesh, session):
    system, messages = "7" * 200, [f"{number:02}" * 40 for number in range(16)]
    turns = [say(mesh.router, message, session, system_prompt=system, max_new_tokens=8) for message in messages]
    sizes = [turn["prompt_tokens"] for turn in turns]
    drops = [number for number in range(1, len(sizes)) if sizes[number] < sizes[number - 1]]
    assert 1 <= len(drops) <= 3
    assert CONTEXT - 130 < max(sizes) <= CONTEXT - 8
    for number in range(1, len(turns)):
        assert turns[number]["reused_tokens"] >= (len(system) if number in drops else sizes[number - 1])
    assert all(sizes[number] > sizes[1] for number in drops)
    assert contents(mesh.router, session)[::2] == messages


def test_a_drop_takes_half_of_the_text_and_the_newest_turn_last():
    def turns(*sizes):
        return [pb.Exchange(user="x" * size) for size in sizes]

    assert [older_half(turns(*sizes)) for sizes in ([9] * 8, [900, 9, 9], [9, 9, 900], [9])] == [4, 1, 2, 1]


def test_a_message_that_cannot_fit_is_refused_and_changes_nothing(mesh, session):
    say(mesh.router, "One", session)
    before = mesh.client.hgetall(key(session))
    response = post(mesh.router, "1" * 600, session, max_new_tokens=500)
    assert response.status_code == 422
    assert f"context of {CONTEXT}" in response.json()["error"]["message"]
    assert mesh.client.hgetall(key(session)) == before
    assert say(mesh.router, "1" * 600, session)


def test_turns_sent_to_two_routers_run_in_the_order_in_which_they_came(mesh, session):
    with ThreadPoolExecutor() as pool, replying(mesh.router, "0", session) as (_, lines):
        waiting = []
        for number, router in enumerate((mesh.second, mesh.router, mesh.second), 1):
            waiting.append(pool.submit(say, router, str(number), session))
            eventually(lambda: mesh.client.llen(key(session) + ":queue") == len(waiting) + 1)
        turns = [parsed(lines)[-1], *(each.result() for each in waiting)]
    assert contents(mesh.second, session) == [
        text for number, turn in enumerate(turns) for text in (str(number), turn["full_response"])
    ]
    sizes = [turn["prompt_tokens"] for turn in turns]
    assert sizes == sorted(set(sizes))


def test_a_stopped_reply_is_kept_as_far_as_it_came(mesh, session):
    with replying(mesh.router, "One", session) as (first, _):
        pass
    after = say(mesh.second, "Two", session)
    one, partial, two, _ = contents(mesh.router, session)
    assert (one, two, partial.startswith(first.strip())) == ("One", "Two", True)
    assert after["prompt_tokens"] < 500


def test_a_reset_ends_the_running_turn_which_brings_nothing_back(mesh, session):
    say(mesh.router, "One", session, system_prompt="1" * 100)
    with replying(mesh.router, "Two", session) as (_, lines):
        assert mesh.second.post("/chat/reset", session_id=session) == {"status": "ok", "session_id": session}
        assert parsed(lines)[-1] == {"type": "error", "message": "the conversation was reset during this turn"}
    assert eventually(lambda: [each for each in latest_records(mesh.router) if each["status"] == 409])
    assert history(mesh.router, session) == {"session_id": session, "turns": 0, "history": [], "tokens_in_engine": 0}
    assert say(mesh.router, "Three", session)["prompt_tokens"] < 100


def test_a_conversation_that_has_lost_its_slot_says_so_and_goes_on_whole(mesh, session):
    first = say(mesh.router, "One", session, system_prompt=session)
    assert history(mesh.router, session)["tokens_in_engine"]

    def displaced():
        say(mesh.router, "Other", None, system_prompt=os.urandom(60).hex())
        return not history(mesh.router, session)["tokens_in_engine"]

    eventually(displaced)
    assert say(mesh.router, "Two", session)["prompt_tokens"] > first["prompt_tokens"]


def test_a_dead_router_does_not_block_its_conversation(mesh, session):
    doomed = mesh.add_router().ready()
    with replying(doomed, "One", session):
        doomed.stop(signal.SIGKILL)
    reply = say(mesh.router, "Two", session)["full_response"]
    assert contents(mesh.router, session) == ["Two", reply]


def test_tenants_have_their_own_conversations(mesh, session):
    router, ann = mesh.add_router(api_key="ann").ready(), {"x-api-key": "ann"}
    say(router, "Secret", session, headers=ann)
    assert history(mesh.router, session)["turns"] == 0
    mesh.router.post("/chat/reset", session_id=session)
    assert history(router, session, ann)["turns"] == 1
    assert post(router, "a", session).status_code == 401
    router.stop()


def test_a_conversation_stored_in_format_1_opens_whole_and_goes_on(mesh):
    session = FIXTURE["session_id"]
    mesh.client.hset(FIXTURE["key"], mapping=FIXTURE["hash"])
    said = ["Hello", "Hi there.", 'Say "snow" in Japanese.\n', "雪 (yuki)", "Thanks 🙂", ""]
    assert contents(mesh.router, session) == said
    done = say(mesh.router, "Bye", session)
    assert contents(mesh.router, session) == [*said, "Bye", done["full_response"]]
    seen = ["You are terse.", said[2], " 雪 (yuki)\n", *said[4:], "Bye"]
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    same = mesh.router.chat([{"role": role, "content": text} for role, text in zip(roles, seen, strict=True)])
    assert same["usage"]["prompt_tokens"] == done["prompt_tokens"]
    assert set(mesh.client.hkeys(FIXTURE["key"])) == {*FIXTURE["hash"], "3"}
    assert mesh.client.ttl(FIXTURE["key"]) == -1


def test_a_conversation_in_a_later_format_is_refused_and_left_alone(mesh, session):
    mesh.client.hset(key(session), mapping=(stored := {"version": "2", "turns": "many"}))
    codes, text = statuses(mesh.router, session)
    assert (codes, text.count("format 2")) == ([409] * 3, 3)
    assert mesh.client.hgetall(key(session)) == stored


def test_a_damaged_conversation_is_refused_until_it_is_reset(mesh, session):
    mesh.client.hset(key(session), mapping=FIXTURE["hash"] | {"2": "{"})
    response = post(mesh.router, "a", session)
    assert (response.status_code, "damaged" in response.text) == (409, True)
    mesh.router.post("/chat/reset", session_id=session)
    assert say(mesh.router, "a", session)


async def test_active_conversations_are_counted_by_worker(mesh, session):
    async with rpc.open_channel(mesh.indexer.address, Trust(TOKEN)) as channel:
        active, worker = router_history.History(channel, Trust(TOKEN), 60).active, mesh.router.workers()[0]["id"]
        before = (await active()).get(worker, 0)
        say(mesh.router, "One", session)
        say(mesh.router, "Two", session)
        assert await active() == {worker: before + 1}
        mesh.router.post("/chat/reset", session_id=session)
        assert (await active()).get(worker, 0) == before
    async with rpc.open_channel(f"127.0.0.1:{free_port()}", Trust()) as channel:
        assert await router_history.History(channel, Trust(), 60).active() == {}


@pytest.mark.parametrize("service", ["redis", "indexer"])
def test_nothing_is_lost_while_a_service_is_down(mesh, session, service):
    first, process = say(mesh.router, "One", session), getattr(mesh, service)
    with ThreadPoolExecutor() as pool, replying(mesh.router, "Two", session) as (_, lines):
        process.stop(signal.SIGKILL)
        patient = pool.submit(say, mesh.second, "Three", session)
        codes, text = statuses(mesh.hasty, session)
        assert (codes, text.count("the indexer or Redis is down")) == ([503] * 3, 3)
        # Until the running turn's lease has run out.
        time.sleep(2)
        process.start()
        replies = [turn["full_response"] for turn in (first, parsed(lines)[-1], patient.result())]
    said = contents(mesh.second, session)
    assert (said[::2], said[1::2]) == (["One", "Two", "Three"], replies)


def test_a_full_redis_takes_no_turn_but_can_be_read_and_emptied(mesh, session):
    say(mesh.router, "One", session)
    mesh.client.config_set("maxmemory", 1)
    try:
        codes, text = statuses(mesh.hasty, session)
    finally:
        mesh.client.config_set("maxmemory", 0)
    assert (codes, '"turns":1' in text, contents(mesh.router, session)) == ([503, 200, 200], True, [])


def test_a_reply_whose_worker_dies_ends_with_an_error_and_the_conversation_goes_on(mesh, session):
    worker = mesh.workers[0]
    with replying(mesh.router, "One", session) as (first, lines):
        worker.stop(signal.SIGKILL)
        mesh.link.cut()
        *tokens, last = parsed(lines)
    assert last["type"] == "error"
    assert contents(mesh.router, session)[1] == "".join([first, *(token["text"] for token in tokens)]).strip()
    eventually(lambda: not mesh.router.ready_workers())
    assert post(mesh.router, "Refused", session).status_code == 503
    worker.start()
    eventually(mesh.router.ready_workers)
    say(mesh.router, "Two", session)
    assert contents(mesh.router, session)[::2] == ["One", "Two"]


def test_only_a_redis_that_can_lose_history_gets_a_warning(mesh, start, redis_program, tmp_path):
    redis = start(Redis(redis_program, tmp_path, "--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru")).ready()
    log = Fleet(start, tmp_path, redis, {}).indexer.log
    eventually(lambda: "appendonly yes" in log.read_text() and "noeviction" in log.read_text())
    assert "history of /chat" not in mesh.indexer.log.read_text()


def test_characters_and_stop_strings_span_tokens_and_history_survives_a_restart_with_a_new_token(up, session):
    # The tiny vocabulary spells each of these with several tokens.
    server = up("--grammar", 'root ::= " é <| 雪🙂<|eot_id|>never sent"', ctx=CONTEXT)
    *tokens, done = parsed(post(server, "1" * 600, session, max_new_tokens=100).text.split("\n\n"))
    assert "".join(token["text"] for token in tokens) == " é <| 雪🙂"
    assert done["full_response"] == "é <| 雪🙂"
    (server.data_dir / "token").unlink()
    server.restart()
    assert contents(server, session) == ["1" * 600, "é <| 雪🙂"]
    after = say(server, "Again", session, max_new_tokens=100)
    assert (after["source"], after["reused_tokens"] >= done["prompt_tokens"]) == ("store", True)
    assert "history of /chat" not in server.log.read_text()


def test_a_model_that_opens_the_next_turn_itself_is_stopped_and_its_template_does_not_think(up, bare, session):
    (opener,) = bare.post("/tokenize", content="<|im_start|>")["tokens"]
    template = CHAT_TEMPLATE + "{%- if enable_thinking is not false %}{{- '1' * 300 }}{%- endif %}"
    server = up("--grammar", f'root ::= <[{opener}]> "user"', "--jinja", "--chat-template", template)
    for message in ("One", "Two"):
        done = say(server, message, session, max_new_tokens=50)
        assert (done["total_tokens"], done["prompt_tokens"] < 300) == (1, True)
    assert contents(server, session) == ["One", "", "Two", ""]


def test_a_base_protocol_engine_gets_only_new_tokens_and_a_whole_window(start, redis_program, tmp_path):
    script, session = Script(tmp_path), "a|1,2\nQUIT"
    options = {"engine_command": shlex.join(script.command), "tokenizer": script.tokenizer_file, "workers": 2}
    server = start(Up(tmp_path, redis_server=redis_program, ctx=CONTEXT, **options)).ready()
    say(server, "say one ", session, system_prompt="Be brief.", max_new_tokens=50)
    held = len(script.requests()[-1]["kv"])
    assert history(server, session)["tokens_in_engine"] == held
    done = say(server, "say 雪<|eot_id|>never sent", session, max_new_tokens=50)
    assert (done["full_response"], done["reused_tokens"]) == ("雪", held)
    assert "never sent" not in script.text(script.requests()[-1]["kv"]).rpartition("assistant")[2]
    for number in range(8):
        assert say(server, f"say {str(number) * 100}", session, max_new_tokens=120)["total_tokens"] == 101
    seen = script.text(script.requests()[-1]["kv"])
    assert ["Be brief." in seen, "6" * 100 in seen, "say one" in seen] == [True, True, False]
    for minute in (5, 6):
        say(server, "say hi", f"at {minute}", system_prompt=f"It is 10:1{minute}. {'Be kind and brief. ' * 8}")
    assert latest_records(server)[0]["miss"]["cause"] == "date"
    server.post("/admin/cache/purge", all=True)
    assert [history(server, session)[field] for field in ("turns", "tokens_in_engine")] == [10, 0]
