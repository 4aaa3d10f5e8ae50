"""The dashboard and chat page, in headless Chromium against a real fleet."""

import re

import pytest
from playwright.sync_api import expect

from harness.browser import chromium, proxied, tab
from harness.conversations import reused, system, text, user
from harness.processes import Up

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 340, "height": 640}
MARKUP = "<img src=x><script>document.title='run'</script> &amp; <b>é世界</b>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def mesh(start_for_module, small, tmp_path_factory):
    return start_for_module(Up(tmp_path_factory.mktemp("page"), **small | {"workers": 2, "slots": 1})).ready()


@pytest.fixture
def page(browser, mesh):
    with tab(browser, mesh.url + "/", viewport=DESKTOP) as page:
        yield page


def ask(mesh, messages, request_id, **headers):
    body = {"messages": messages, "max_tokens": 2}
    response = mesh.http.post("/v1/chat/completions", json=body, headers={"x-request-id": request_id, **headers})
    return response.raise_for_status().json()


def row_of(page, request_id):
    return page.locator(".request", has_text=request_id)


def set_up_chat(page, **settings):
    page.get_by_role("button", name="Settings").click()
    # Greedy, so that no run draws an empty reply.
    for name, value in ({"top_k": 1} | settings).items():
        page.locator(f"#settings [name={name}]").fill(str(value))


def say(page, message):
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")


def converse(page, message):
    """Returns the line of figures under the reply."""
    turns = page.locator(".message[data-role=user]").count()
    say(page, message)
    footer = page.locator(".message[data-role=assistant] footer").nth(turns)
    expect(footer).to_contain_text("tokens/s")
    return footer


def said(page):
    return page.locator(".message .text").all_text_contents()


def test_the_page_may_run_only_its_own_files_and_not_be_framed(mesh):
    policy = mesh.http.get("/").headers["content-security-policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert mesh.http.get("/page/..%2f__init__.py").status_code == 404


def test_requests_arrive_as_bars_and_the_totals_are_the_fleets(page, mesh):
    ask(mesh, [system("bars", 150), user(1, 50)], "bars-first")
    reply = ask(mesh, [system("bars", 150), user(2, 50)], "bars-second")
    prompt, row = reply["usage"]["prompt_tokens"], row_of(page, "bars-second")
    expect(row.locator(".count")).to_have_text(f"{reused(reply):,} of {prompt:,}")
    widths = [row.locator(f"i.{part}").bounding_box()["width"] for part in ("reused", "computed")]
    assert widths[0] / sum(widths) == pytest.approx(reused(reply) / prompt, abs=0.01)

    stats = mesh.http.get("/admin/stats").json()
    rate = 1000 * stats["reused_tokens"] // stats["prompt_tokens"] / 10
    expect(page.locator("#totals")).to_contain_text(f"{rate:g}%")
    expect(page.locator("#totals")).to_contain_text(f"over {stats['requests']} requests")

    page.locator("#chart circle").first.click()
    record = mesh.http.get("/admin/requests/bars-second").json()
    expect(row.get_by_text(f"{record['worker']} · {record['placement']}")).to_be_visible()


def test_a_miss_opens_by_keyboard_to_its_cause_with_the_difference_as_text(page, mesh):
    for day in (14, 15):
        prompt = f"{text('dated', 30)} <i>Today is 2026-03-{day}.</i> {text('rest', 200)}"
        ask(mesh, [{"role": "system", "content": prompt}, user("dated")], f"dated-{day}")
    miss, row = mesh.http.get("/admin/requests/dated-15").json()["miss"], row_of(page, "dated-15")
    expect(row.locator(".chip")).to_have_text("date changed")
    row.locator("summary").press("Enter")
    for shown in (miss["remedy"], miss["where"], f"token {miss['position']}", f"{miss['tokens']} tokens"):
        expect(row.locator(".reason").get_by_text(shown)).to_be_visible()
    expect(row.locator(".difference dd")).to_contain_text([f"<i>Today is 2026-03-{day}.</i>" for day in (14, 15)])
    expect(row.locator("mark")).to_have_text(["2026-03-14.</i>", "2026-03-15.</i>"])

    ask(mesh, [{"role": "system", "content": prompt}, user("dated")], "dated-again")
    expect(row_of(page, "dated-again")).to_be_visible()
    page.get_by_label("Misses only").check()
    expect(row_of(page, "dated-again")).to_have_count(0)
    expect(row_of(page, "dated-14")).to_be_visible()


def test_an_open_row_keeps_its_focus_and_selection_while_newer_requests_push_it_off_the_list(page, mesh):
    ask(mesh, [user("kept")], "kept-open")
    row = row_of(page, "kept-open")
    row.locator("summary").click()
    row.locator("[data-text=request]").evaluate("node => getSelection().selectAllChildren(node)")
    for number in range(22):
        ask(mesh, [user("kept")], f"newer-{number}")
    expect(page.locator(".request").first).to_contain_text("newer-21")
    expect(page.locator(".request")).to_have_count(21)
    expect(row.locator(".detail")).to_be_visible()
    expect(row.locator("summary")).to_be_focused()
    assert page.evaluate("getSelection().toString()").endswith("kept-open")

    page.get_by_role("button", name="Show more").click()
    expect(row_of(page, "newer-0")).to_be_visible()
    expect(row).to_have_count(1)

    dots = page.locator("#chart circle").count()
    page.get_by_label("Pause").check()
    ask(mesh, [user("kept")], "while-paused")
    expect(page.locator("#chart circle")).to_have_count(dots + 1)
    expect(row_of(page, "while-paused")).to_have_count(0)
    page.get_by_label("Pause").uncheck()
    expect(row_of(page, "while-paused")).to_be_visible()


def test_a_worker_is_drained_and_resumed_by_keyboard(page, mesh):
    name = mesh.workers()[0]["id"]
    row = page.locator(".worker").first
    page.get_by_role("button", name=f"Drain {name}").press("Enter")
    expect(page.get_by_role("button", name=f"Resume {name}")).to_be_enabled()
    assert [worker["state"] for worker in mesh.workers()] == ["drained", "ready"]
    page.keyboard.press("Enter")
    expect(row.locator(".state")).to_have_text("ready")
    assert len(mesh.ready_workers()) == 2


def test_a_chat_shows_its_reuse_and_survives_a_reload_until_it_is_reset(page, mesh):
    settings = {"system_prompt": text("chat", 60), "max_new_tokens": 8, "temperature": 0.2, "top_k": 1, "top_p": 0.9}
    set_up_chat(page, **settings)
    with page.expect_request("**/chat") as sent:
        converse(page, MARKUP)
    assert sent.value.post_data_json.items() >= settings.items()
    footer = converse(page, "And then?")
    [record] = mesh.http.get("/admin/requests?limit=1").json()["requests"]
    assert record["reused_tokens"] > 150
    expect(footer).to_contain_text(f"{record['reused_tokens']} of {record['prompt_tokens']} tokens reused")

    history_path = f"/chat/history?session_id={sent.value.post_data_json['session_id']}"
    assert said(page) == [message["content"] for message in mesh.http.get(history_path).json()["history"]]
    assert said(page)[0] == MARKUP
    before = page.locator(".message").all_text_contents()
    page.reload()
    expect(page.locator(".message")).to_have_count(4)
    assert page.locator(".message").all_text_contents() == before
    expect(page.locator("[name=top_k]")).to_have_value("1")

    page.get_by_role("button", name="Reset").click()
    expect(page.locator(".message")).to_have_count(0)
    assert mesh.http.get(history_path).json()["history"] == []


def test_a_message_that_is_refused_returns_to_its_field(page, mesh):
    say(page, too_long := text("too long", 2000))
    expect(page.locator("#chat-error")).to_contain_text("context")
    expect(page.get_by_label("Message")).to_have_value(too_long)

    set_up_chat(page, top_k=0)
    say(page, "Hello")
    expect(page.get_by_label("Top k")).to_be_focused()
    assert said(page) == []


def test_a_reply_shows_as_it_comes_and_stop_closes_its_stream_and_keeps_it(browser, mesh):
    with proxied(mesh, "/slow", stall=True) as url, tab(browser, url, viewport=DESKTOP) as page:
        set_up_chat(page, max_new_tokens=500)
        say(page, "Hello")
        reply = page.locator(".message[data-role=assistant]")
        expect(reply.locator(".text")).not_to_be_empty()
        with page.expect_event("requestfailed", lambda request: request.url == url + "chat"):
            page.get_by_role("button", name="Stop").click()
        expect(reply.locator("footer")).to_contain_text(stopped := re.compile(r"tokens reused.*Stopped", re.DOTALL))
        expect(page.get_by_role("button", name="Send")).to_be_focused()
        [_, partial] = said(page)
        page.reload()
        expect(reply.locator("footer")).to_contain_text(stopped)
        assert said(page)[1].startswith(partial)


def test_a_phone_has_both_views_and_nothing_to_scroll_sideways(browser, mesh):
    ask(mesh, [user("phone")], "phone-" + "x" * 50)
    with tab(browser, mesh.url + "/", viewport=PHONE, is_mobile=True, has_touch=True, color_scheme="dark") as page:
        overflow = "node => node.scrollWidth - node.clientWidth"
        row_of(page, "phone-").locator("summary").tap()
        assert [page.locator(part).evaluate(overflow) for part in ("html", "#fleet")] == [0, 0]
        background = page.locator("body").evaluate("node => getComputedStyle(node).backgroundColor")
        assert max(map(int, re.findall(r"\d+", background))) < 50

        page.get_by_role("link", name="Chat").tap()
        expect(page.locator("#fleet")).to_be_hidden()
        set_up_chat(page, max_new_tokens=4)
        converse(page, "w" * 200)
        assert [page.locator(part).evaluate(overflow) for part in ("html", "#transcript")] == [0, 0]
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)


def test_it_works_under_a_proxys_path_prefix(browser, mesh):
    with proxied(mesh, "/tools/kvmesh") as url, tab(browser, url, viewport=DESKTOP) as page:
        set_up_chat(page, max_new_tokens=4)
        converse(page, "Hello")
        expect(page.locator(".worker")).to_have_count(2)
        expect(page.locator(".request").first).to_contain_text("/chat")


def test_a_hidden_page_asks_nothing_until_it_is_seen_again(page):
    # Headless Chromium never hides a page. Its clock is replaced so that a minute takes no time.
    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    asked = []
    page.clock.install()
    page.add_init_script(f"({set_hidden})(true)")
    page.reload()
    expect(page.locator(".worker")).to_have_count(2)
    page.on("request", lambda request: "/admin/" in request.url and asked.append(request.url))
    page.clock.run_for(60_000)
    assert not asked
    with page.expect_request("**/admin/stats"):
        page.evaluate(set_hidden, False)


def test_keys_open_the_chat_and_the_fleet_and_an_outage_is_shown(browser, up):
    mesh = up(api_key="key-of-ann", admin_key="key-of-admin")
    with tab(browser, mesh.url + "/", viewport=DESKTOP) as page:

        def enter(key):
            expect(page.get_by_label("Key", exact=True)).to_be_focused()
            page.keyboard.insert_text(key)
            page.keyboard.press("Enter")

        for key, objection in (("wrong", "not known"), ("clé", "printable ASCII")):
            enter(key)
            expect(page.locator("#key-error")).to_contain_text(objection)
        enter(" key-of-ann ")
        expect(page.locator("#locked")).to_contain_text("your own requests")
        ask(mesh, [user("other")], "of-admin", **{"x-api-key": "key-of-admin"})
        set_up_chat(page, max_new_tokens=4)
        converse(page, "Hello")
        expect(page.locator(".request")).to_contain_text(["/chat"])
        expect(page.locator(".request")).to_have_count(1)
        expect(page.locator(".admin:visible")).to_have_count(0)

        page.get_by_role("button", name="Enter a key").click()
        enter("key-of-admin")
        expect(page.locator(".request")).to_have_count(2)
        # That conversation was another tenant's.
        expect(page.locator(".message")).to_have_count(0)
        page.reload()
        expect(page.locator(".worker")).to_have_count(1)
        assert "key-of" not in page.evaluate("JSON.stringify(localStorage)")

        mesh.stop()
        expect(page.locator("#trouble")).to_contain_text("kvmesh cannot be reached")
        say(page, "Anyone?")
        expect(page.locator("#chat-error")).to_contain_text("cannot be reached")
        expect(page.get_by_label("Message")).to_have_value("Anyone?")
        mesh.start()
        expect(page.locator(".worker .state")).to_have_text("ready")
        expect(page.locator("#trouble")).to_be_empty()

        page.get_by_role("button", name="Key", exact=True).click()
        page.get_by_role("button", name="Forget key").click()
        expect(page.get_by_role("status")).to_have_text("Locked")
        expect(page.locator(".worker")).to_have_count(0)
