"""Each reason for a miss and each cause of a divergence, provoked through the public API; and what is no miss."""

import json
import random
import uuid
from contextlib import closing

import pytest
from msgspec import Raw

from harness.attached import Swap, UsersServer
from harness.conversations import common_length, system, text, user
from harness.fleet import SlowLink, worker_id
from harness.processes import Up, eventually, free_port
from kvmesh.prefix import Tokens, scoped
from kvmesh_worker.misses import memory
from kvmesh_worker.misses.causes import Difference
from kvmesh_worker.misses.likeness import Comparison, compare
from kvmesh_worker.misses.outline import Outline
from tiny_adapters import lora
from tiny_models import CHAT_TEMPLATE, tiny_model

RULES = text("rules", 60)
THINKING_TEMPLATE = CHAT_TEMPLATE.replace(
    "{%- if message.content is string %}",
    "{%- if message.reasoning_content %}{{- '<think>' + message.reasoning_content + '</think>' }}{%- endif %}"
    "{%- if message.content is string %}",
)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def history(turns, first=0):
    pairs = ([user(("q", turn), 15), said("assistant", text(("a", turn), 15))] for turn in range(first, turns))
    return [*(message for pair in pairs for message in pair), user(("q", turns), 15)]


def tool(name):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    return {"name": name, "description": text(name, 8), "parameters": schema}


def as_chat(opening, messages, tools):
    fields = {"tools": [{"type": "function", "function": each} for each in tools]} if tools else {}
    return "/v1/chat/completions", {"messages": [said("system", opening), *messages], "max_tokens": 1, **fields}


def as_messages(opening, messages, tools):
    def turn(message):
        thought = [{"type": "thinking", "thinking": words} for words in [message.get("reasoning_content")] if words]
        return said(message["role"], [*thought, {"type": "text", "text": message["content"]}])

    tools = [{**each, "input_schema": each["parameters"]} for each in tools]
    return "/v1/messages", {"system": opening, "messages": list(map(turn, messages)), "tools": tools, "max_tokens": 1}


def as_responses(opening, messages, tools):
    items = []
    for message in messages:
        if words := message.get("reasoning_content"):
            items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": words}]})
        items.append(said(message["role"], message["content"]))
    tools = [{"type": "function", **each} for each in tools]
    return "/v1/responses", {"instructions": opening, "input": items, "tools": tools, "max_output_tokens": 1}


def record(server, path, body, key=None):
    headers = {"x-api-key": key} if key else {}
    response = server.http.post(path, json=body, headers=headers)
    assert response.status_code == 200, response.text
    return server.http.get(f"/v1/requests/{response.headers['x-request-id']}", headers=headers).json()


def miss(server, messages, key=None, **fields):
    return record(server, "/v1/chat/completions", {"messages": messages, "max_tokens": 1, **fields}, key)["miss"]


@pytest.fixture(scope="module")
def shared_mesh(start_for_module, small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("misses")
    (folder / "keys").write_text("ann\nbob\n")
    (folder / "template").write_text(THINKING_TEMPLATE)
    options = small | {"keys_file": folder / "keys", "admin_key": "admin"}
    flags = "--chat-template-file", folder / "template", "--lora", lora(folder / "lora", 1)
    mesh = Up(folder, *flags, **options)
    mesh.http.headers["x-api-key"] = "ann"
    return start_for_module(mesh).ready()


@pytest.fixture
def ask(shared_mesh, request):
    """A request's miss, under a salt of the test's own."""
    return lambda messages, **fields: miss(shared_mesh, messages, cache_salt=request.node.name, **fields)


def changed(messages, index, **fields):
    return [{**message, **fields} if at == index else message for at, message in enumerate(messages)]


TOOLS = list(map(tool, ("read_file", "write_file", "search")))
# The system prompt, the messages and the tools of two requests, and where they part.
CHANGES = {
    "date": (
        (f"It is 2026-03-14 09:26. {RULES}", history(1), []),
        (f"It is 2026-03-14 09:31. {RULES}", history(2), []),
        "messages[0] (system)",
    ),
    "id": (
        (f"{RULES} Session {uuid.UUID(int=7**45)}.", history(1), []),
        (f"{RULES} Session {uuid.UUID(int=5**55)}.", history(2), []),
        "messages[0] (system)",
    ),
    "tool_order": (
        (RULES, history(0), TOOLS),
        (RULES, history(1), [TOOLS[0], TOOLS[2], TOOLS[1]]),
        "tools[1] (search)",
    ),
    "reasoning": (
        (RULES, changed(history(2), 3, reasoning_content=text("thought", 20)), []),
        (RULES, history(3), []),
        "messages[4] (assistant)",
    ),
    "trimmed": ((RULES, history(3), []), (RULES, history(4, first=2), []), "messages[1] (user)"),
    "edit": (
        (RULES, history(2), []),
        (RULES, changed(history(2), 2, content=text("second thoughts", 15)), []),
        "messages[3] (user)",
    ),
}


@pytest.mark.parametrize("dialect", [as_chat, as_messages, as_responses])
@pytest.mark.parametrize("cause", CHANGES)
def test_each_cause_is_named_in_each_dialect(shared_mesh, request, cause, dialect):
    *requests, where = CHANGES[cause]
    bodies = [(path, body | {"cache_salt": request.node.name}) for path, body in (dialect(*each) for each in requests)]
    first, second = (record(shared_mesh, path, body) for path, body in bodies)
    found = second["miss"]
    assert first["miss"]["reason"] == "new"
    assert (found["reason"], found["cause"], found["where"]) == ("diverged", cause, where)
    assert found["position"] == second["reused_tokens"]
    assert 16 < found["tokens"] <= second["prompt_tokens"] - second["reused_tokens"]
    assert 0 < found["seconds"] <= second["first_token_seconds"]
    assert found["remedy"]
    assert found["before"] != found["after"]


def test_ordinary_turns_repeats_and_other_conversations_do_not_diverge(shared_mesh, ask, request):
    messages = [system("shared", 100), user("first")]
    for turn in range(3):
        body = {"messages": messages, "max_tokens": 32, "temperature": 0, "cache_salt": request.node.name}
        reply = shared_mesh.post("/v1/chat/completions", **body)["choices"][0]["message"]["content"]
        found = shared_mesh.http.get("/v1/requests?limit=1").json()["requests"][0]["miss"]
        assert found is None if turn else found["reason"] == "new"
        messages += [said("assistant", reply.strip()[turn:]), user(turn, 20 + 200 * (turn == 1))]
    assert ask(messages) is ask(messages) is ask(messages[:2]) is None
    for question in ("What is the capital of France? Be brief.", "What is the capital of Peru? Be brief."):
        assert ask([messages[0], said("user", question)]) is None
    for seed in ("one", "another"):
        assert ask([said("user", "hi")] if seed == "one" else [system(seed, 60), *history(1)])["reason"] == "new"


def test_questions_after_the_same_examples_are_no_edit_but_a_rewritten_turn_is(ask):
    examples = history(2)[:-1]
    ask([*examples, user("one")])
    assert ask([*examples, user("two")]) is None
    answered = [*examples, user("two"), said("assistant", "so")]
    assert ask([*answered, user("three")]) is None
    assert ask([*answered, user("four")])["cause"] == "edit"


def test_turns_that_ran_unrendered_are_compared_too(ask):
    opening = system("unrendered", 60)
    assert [ask([opening, *history(turns)]) for turns in range(4)][1:] == [None] * 3
    assert ask([opening, *history(4, first=2)])["cause"] == "trimmed"


def test_reasoning_that_the_model_wrote_and_the_client_dropped_is_named(ask):
    messages = [user("think", 40)]
    ask(messages, grammar=f'root ::= "<think>{text("thought", 12)}</think>the answer"', max_tokens=200)
    found = ask([*messages, said("assistant", "the answer"), user("next")])
    assert (found["cause"], found["where"]) == ("reasoning", "messages[1] (assistant)")


def test_a_completion_diverges_at_the_exact_token(shared_mesh):
    prompts = [f"{text('head', 30)} Today is {day}. {RULES}" for day in ("Monday, 3 May 2027", "Tuesday, 4 May 2027")]
    tokens = [shared_mesh.post("/tokenize", content=prompt, add_special=True)["tokens"] for prompt in prompts]
    found = [record(shared_mesh, "/v1/completions", {"prompt": each, "max_tokens": 1}) for each in prompts][1]["miss"]
    assert (found["cause"], found["where"], found["position"]) == ("date", "prompt", common_length(*tokens))
    assert found["tokens"] == len(tokens[1]) - found["position"]


def test_new_sessions_of_chat_are_no_edits_of_each_other(shared_mesh):
    for message in (
        "Hello",
        "Good day",
        "Who are you? Answer in a few short words.",
        "Why? Answer in a few short words.",
    ):
        body = {"message": message, "system_prompt": text("sessions", 40), "max_new_tokens": 1}
        found = record(shared_mesh, "/chat", body)["miss"]
        assert found["reason"] == "new" if message == "Hello" else found is None


def test_a_new_date_is_named_although_another_conversation_has_computed_the_system_prompt(ask):
    old, new = (said("system", f"Today is 2027-01-0{day}. {RULES}") for day in (1, 2))
    ask([old, *history(2)])
    assert ask([new, user("the day's first")])["cause"] == "date"
    assert ask([new, *history(3)])["cause"] == "date"


def test_a_conversation_that_changes_twice_is_compared_with_its_latest_form(ask):
    def with_tools(*names):
        return ask(**as_chat(RULES, history(1), list(map(tool, names)))[1])

    with_tools("read", "write", "bash")
    assert with_tools("bash", "write", "read")["cause"] == "tool_order"
    found = with_tools("bash", "write", "read", "grep")
    assert (found["cause"], found["where"]) == ("edit", "tools[3] (grep)")


def test_state_under_a_requests_own_adapter_diverges_and_is_lost_as_unsupported(ask):
    def on(day):
        return ask([said("system", f"Today is 2027-01-0{day}. {RULES}"), user(1)], lora=[{"id": 0, "scale": 0.5}])

    assert (on(1)["reason"], on(1), on(2)["cause"]) == ("new", None, "date")
    for seed in range(6):
        ask([user(seed, 70)], lora=[{"id": 0, "scale": 0.5}])
    assert on(1)["reason"] == "unsupported"


def test_a_client_that_leaves_gets_its_reason_all_the_same(shared_mesh, ask, request):
    ask([said("system", f"At 10:15. {RULES}"), user(1)])
    body = {"messages": [said("system", f"At 10:16. {RULES}"), user(1)], "cache_salt": request.node.name}
    body |= {"max_tokens": 3000, "ignore_eos": True, "stream": True}
    with shared_mesh.http.stream("POST", "/v1/chat/completions", json=body) as response:
        next(response.iter_lines())
    path = f"/v1/requests/{response.headers['x-request-id']}"
    found = eventually(lambda: shared_mesh.http.get(path).json().get("miss"))
    assert found["cause"] == "date"
    assert found["seconds"] <= shared_mesh.http.get(path).json()["first_token_seconds"]


def test_only_a_tenant_is_compared_with_its_prompts_and_reads_their_text(shared_mesh):
    def send(key, names):
        return record(shared_mesh, *as_chat(RULES, history(0), list(map(tool, names))), key)

    def read(path, key):
        return shared_mesh.http.get(path, headers={"x-api-key": key})

    send("ann", ["zebrafinch", "quokka"])
    assert send("bob", ["quokka", "zebrafinch"])["miss"]["reason"] == "new"
    own = send("ann", ["quokka", "zebrafinch"])
    assert ("zebrafinch" in own["miss"]["before"], own["miss"]["where"]) == (True, "tools[0] (quokka)")
    hidden = own["miss"] | {"before": None, "after": None, "where": "tools[0]"}
    assert read(f"/admin/requests/{own['id']}", "admin").json()["miss"] == hidden
    assert read(f"/v1/requests/{own['id']}", "bob").status_code == 404
    assert len(read("/v1/requests", "bob").json()["requests"]) == 1
    assert [read("/admin/requests", key).status_code for key in ("ann", "nobody")] == [403, 401]
    kept = b"".join(file.read_bytes() for file in [shared_mesh.log, *shared_mesh.data_dir.glob("redis/**/*.aof")])
    assert b"tool_order" in kept
    assert b"quokka" not in kept
    assert b"zebrafinch" not in kept


def test_restarts_keep_divergences_and_show_changed_settings_and_a_full_store(start, small, tmp_path):
    def dated(day):
        return [said("system", f"Today is March {day}, 2027. {RULES}"), user(1)]

    def restarted(*engine_flags, **options):
        mesh = start(Up(tmp_path, *engine_flags, **small | {"slots": 1, "api_key": "ann", **options}))
        mesh.http.headers["x-api-key"] = "ann"
        return mesh.ready()

    miss(mesh := restarted(), dated(1))
    mesh.stop()
    mesh = restarted()
    assert miss(mesh, dated(2))["cause"] == "date"
    mesh.stop()
    mesh = restarted("--rope-freq-base", "5000", cache_size="2MB", staging_size=0)
    found = miss(mesh, dated(2))
    assert (found["reason"], found["position"], found["cause"]) == ("identity", 0, None)
    assert miss(mesh, dated(2), cache_salt="another")["reason"] == "new"
    conversations = [[user(seed, 300)] for seed in range(4)]
    assert [miss(mesh, each)["reason"] for each in conversations] == ["new"] * 4
    assert miss(mesh, [*conversations[0], said("assistant", "so"), user("on")])["reason"] == "evicted"
    reasons = [each["miss"]["reason"] for each in mesh.http.get("/v1/requests").json()["requests"]]
    assert reasons[-3:] == ["identity", "diverged", "new"], "the records outlive a restart"


def test_state_that_cannot_be_cut_is_unsupported_where_it_has_no_checkpoint(up):
    mesh, document = up(model=tiny_model("mamba"), slots=1), text("document", 100)
    first = [said("user", f"{document} {text(1, 10)}")]
    assert miss(mesh, first)["reason"] == "new"
    assert miss(mesh, [*first, said("assistant", "so"), user("on")]) is None
    assert miss(mesh, [said("user", f"{document} {text(2, 10)}")])["reason"] == "unsupported"
    late = [miss(mesh, [said("system", f"{RULES} At 10:1{minute}."), user(1)]) for minute in (5, 6)][1]
    assert (late["cause"], late["tokens"] > late["position"]) == ("date", True), "it costs what came before it too"


def test_misses_and_records_are_fleet_wide(fleet):
    port = free_port()
    with closing(SlowLink(port, 600_000)) as link:
        first = fleet.add_worker(port=port, advertise=f"127.0.0.1:{link.port}", ctx=1024)
        one, document = fleet.add_router().ready(), [user("document", 250)]
        one.chat([said("system", f"Request a41f09c2. {RULES}"), user(1)])
        one.chat(document)
        second = fleet.add_worker()
        other = fleet.add_router().ready()
        # Too long for the first worker.
        rest = [said("assistant", "so"), user("rest", 350)]
        other.chat([said("system", f"Request 7be3d510. {RULES}"), user(1), *rest])
        [newest] = one.http.get("/admin/requests?limit=1").json()["requests"]
        assert (newest["worker"], newest["miss"]["cause"]) == (worker_id(second), "id")
        assert "a41f09c2" in newest["miss"]["before"]
        assert miss(other, [*document, *rest])["reason"] == "cheaper_to_compute"
        records = other.http.get("/admin/requests").json()["requests"]
        assert [each["worker"] for each in records] == [worker_id(second)] * 2 + [worker_id(first)] * 2


def cause_of(earlier, later):
    return Difference(earlier, later, Outline()).cause


@pytest.mark.parametrize(
    ("cause", "one", "other"),
    [
        ("date", "2027-01-02T11:48:47.123Z", "2027-01-02T11:48:47.981Z"),
        ("date", "Sat Jan  2 11:48:47 UTC 2027", "Sun Jan  3 08:00:01 UTC 2027"),
        ("date", "26 Jul 2024", "27 Jul 2024"),
        ("date", "January 31st, 2027", "February 1st, 2027"),
        ("date", "1/9/2027", "1/10/2027"),
        ("date", "31.12.2026", "01.01.2027"),
        ("date", "9:59 AM", "10:00 AM"),
        ("date", "3 May 10:15", "3 May 10:16"),
        ("date", "the market 10:15", "the market 10:16"),
        ("edit", "market 10", "market 11"),
        ("date", "1798890527", "1798890611"),
        ("date", "2027\u5e741\u67082\u65e5", "2027\u5e741\u67083\u65e5"),
        ("id", "20270102-1234-4abc-8def-0123456789ab", "20270103-9999-4abc-8def-0123456789ab"),
        ("id", "commit 9a664c9", "commit e014f5e"),
        ("id", "req_011CSHoEeqs5C35K2UUqR7Fy", "req_011CSJx8Lw2vBn3Tq9ZkD4Ma"),
        ("id", '"requestId": 17', '"requestId": 18'),
        ("id", "in /tmp/tmpk2j4hx9a", "in /tmp/tmp8qzw1m3c"),
        ("id", "Session: kqzwv", "Session: bnrtx"),
        ("edit", "at most 3 words", "at most 5 words"),
        ("edit", "you may decline", "you march on"),
        ("edit", "use version 1.2.3", "use version 1.2.4"),
        ("edit", "a decade", "a facade"),
        ("edit", "<think>yes, surely</think>", "<think>no, never</think>"),
        ("reasoning", "<think>\nhmm\n</think>\n\nYes", "<think>\n\n</think>\n\nYes"),
        ("reasoning", "<|channel|>analysis<|message|>hmm<|end|>", "<|channel|>final<|message|>Yes"),
        ("reasoning", "[THINK]hmm[/THINK]Yes", "Yes"),
        ("trimmed", text("gone", 40), ""),
    ],
)
def test_causes_are_told_apart_as_people_write_them(cause, one, other):
    assert cause_of(f"Note: {one} {RULES}", f"Note: {other} {RULES}".replace("Note:  ", "Note: ")) == cause


def difference_of(earlier, later):
    one, other = ("".join(f"<|{m['role']}|>\n{m['content']}<|end|>\n" for m in each) for each in (earlier, later))
    return Difference(one, other, Outline.of_chat({"messages": Raw(json.dumps(later).encode())}, other))


def test_trimming_is_told_from_edits_near_the_front():
    old = [system(0, 20), *history(6)]
    stamped = [said(each["role"], f"[10:{10 + at}] {each['content']}") for at, each in enumerate(old)]
    assert difference_of(stamped, [stamped[0], *stamped[5:]]).cause == "trimmed"
    assert difference_of(old, [*old[:2], *old[6:]]).cause == "trimmed"
    assert difference_of(old, [old[0], said("user", "In short: rivers."), *old[8:]]).cause == "trimmed"
    assert difference_of(old, changed(old, 1, content="In short: rivers.")).cause == "edit"
    assert difference_of(old, changed(old, 1, content=old[1]["content"][20:])).cause == "edit"
    assert difference_of(old, [*old[:7], *old[9:]]).cause == "edit"


def test_long_prompts_that_are_unrelated_have_no_overlap_by_chance():
    one, other = (Tokens.of(random.Random(seed).choices(range(50_000), k=100_000)) for seed in (1, 2))
    assert compare(one, other, 8) == Comparison(0)
    moved = compare(one[:10] + one[60_000:] + other[:500], one, 8)
    assert (moved.position, moved.reach) == (10, 40_010)


def test_the_memory_of_prompts_is_bounded_and_keeps_tenants_apart():
    root, ann, bob = bytes(16), (b"ann", b""), (b"bob", b"")
    prompts, long = memory.Memory([root]), Tokens(bytes(400_000))

    def fill(count, length):
        for _ in range(count):
            prompts.add(memory.Seen(scoped(root, *ann), long[:length], length))
        return prompts.of(ann, b"another namespace", 0)

    assert len(fill(2000, 10)) == memory.MOST_PROMPTS
    kept = fill(200, len(long))
    assert memory.MOST_BYTES / 2 < sum(len(each.tokens.packed) + each.runs.nbytes for each in kept) <= memory.MOST_BYTES
    assert prompts.of(bob, scoped(root, *bob), 0) == prompts.of((b"", b""), root, 0) == []
    prompts.forget(lambda namespace: namespace == scoped(root, *ann))
    assert prompts.of(ann, scoped(root, *ann), 0) == []


def test_chat_loads_a_swapped_model_and_explaining_a_miss_never_does(start, engine, model, redis_program, tmp_path):
    servers = {"a": UsersServer(engine, tmp_path, "-m", model), "b": UsersServer(engine, tmp_path, "-m", model)}
    with closing(Swap(servers)) as swap:
        mesh = start(Up(tmp_path, attach=swap.url, redis_server=redis_program)).ready()
        assert '"done"' in mesh.http.post("/chat", json={"message": "Hi", "model": "a", "max_new_tokens": 1}).text
        for day, name in ((1, "a"), (2, "a"), (2, "b")):
            mesh.chat([said("system", f"Today is 2027-01-0{day}. {RULES}"), user(1)], model=name)
        assert mesh.http.get("/admin/requests").json()["requests"][1]["miss"]["reason"] == "diverged"
        purged = mesh.post("/admin/cache/purge", all=True)["workers"]
        assert sum("while it is loaded" in each for worker in purged for each in worker["remains"]) == 1
        assert mesh.stop() == 0
        assert swap.loads == ["a", "b"]
