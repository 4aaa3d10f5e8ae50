"""When a saved slot is cut into chunks, on a real engine."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest

from kvmesh.prefix import Tokens
from kvmesh.tasks import Notifier
from kvmesh_cli.engine_setup import EngineOptions, prepare
from kvmesh_worker import decisions
from kvmesh_worker.archive import Archive
from kvmesh_worker.process import open_engines
from kvmesh_worker.slot_cache import SlotCache
from kvmesh_worker.slots import Held, Job
from kvmesh_worker.store.store import ChunkStore

PROMPT = Tokens.of([10 + number % 50 for number in range(300)])


@pytest.fixture(scope="module")
def launch(engine, model):
    return prepare(EngineOptions(str(model), None, engine, 2, 1024, 1, []), 1)[0]


@pytest.mark.parametrize("trigger", ["the first token", "the request's end", "a flush", "the delay's end"])
async def test_a_saved_slot_is_not_cut_while_another_request_awaits_its_first_token(
    launch, tmp_path, monkeypatch, trigger
):
    monkeypatch.setattr(decisions, "cut_delay", lambda *_: 0.01 if trigger == "the delay's end" else 600)
    async with AsyncExitStack() as stack, AsyncExitStack() as request:
        changed, (staging, start) = Notifier(), await open_engines(stack, launch, tmp_path, 0)
        archive = Archive(ChunkStore(tmp_path, changed, quota=None), staging)
        cache = SlotCache(await stack.enter_async_context(start(archive, None)), archive, changed)
        (saved, other), namespace = cache.slots, cache.engine.facts.namespace
        await cache.engine.prefill(saved.id, PROMPT, reuse=False)
        saved.held = Held(namespace, PROMPT, prompt_end=len(PROMPT), storable=True)
        await request.enter_async_context(cache.lease(other, job := Job(namespace)))
        await cache.save(saved)

        if trigger != "the delay's end":
            await changed.wait(0.3)
            assert not archive.store.used_bytes
            assert archive.longest(namespace, PROMPT) == len(PROMPT)
        if trigger == "the first token":
            job.replying_since = time.monotonic()
            changed.notify()
        elif trigger == "the request's end":
            await request.aclose()
        async with asyncio.timeout(60):
            if trigger == "a flush":
                await archive.flush()
            while archive.store.match(namespace, PROMPT).length < len(PROMPT):
                await changed.wait()
        await archive.flush()
