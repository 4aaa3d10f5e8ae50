"""Headless Chromium, and a reverse proxy to put before a router."""

import asyncio
import shutil
import threading
from contextlib import contextmanager

import aiohttp
from aiohttp import web
from playwright.sync_api import expect, sync_playwright

from harness.processes import free_port

# The limit only keeps a broken test from hanging.
PATIENCE_MS = 60_000
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    """The one on PATH, else the one from `playwright install chromium`."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser:
        yield browser


@contextmanager
def tab(browser, url, **options):
    """A fresh profile's page, which must throw nothing, keep to its policy and load nothing outside `url`."""
    faults = []
    with browser.new_context(reduced_motion="reduce", **options) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        yield page
    assert not faults


@contextmanager
def proxied(server, prefix, *, stall=False):
    """The URL at which `server` is served under a path prefix, and nothing else is.

    With `stall`, a stream of events goes no further than its first, until the client leaves.
    """

    async def relay(request):
        target = server.url + request.path_qs.removeprefix(prefix)
        body = await request.read()
        async with aiohttp.request(request.method, target, headers=request.headers, data=body) as answer:
            response = web.StreamResponse(status=answer.status, headers=answer.headers)
            await response.prepare(request)
            async for line in answer.content:
                await response.write(line)
                if stall and line.startswith(b"data:"):
                    await asyncio.Future()
            return response

    app = web.Application()
    app.router.add_route("*", prefix + "/{rest:.*}", relay)
    runner, port, loop = web.AppRunner(app, handler_cancellation=True), free_port(), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def run(step):
        asyncio.run_coroutine_threadsafe(step, loop).result()

    try:
        run(runner.setup())
        run(web.TCPSite(runner, "127.0.0.1", port).start())
        yield f"http://127.0.0.1:{port}{prefix}/"
    finally:
        run(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
