"""What carries a reply from the engine to the worker's caller."""

import asyncio

from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker import outbox


async def sent_after(first, pause, later):
    """The two bodies that go out while the reply is still running."""
    box, written = outbox.Outbox(), asyncio.Queue[pb.GenerateEvent]()
    delivering = asyncio.create_task(box.deliver(written.put))
    async with asyncio.timeout(30):
        await box.put_body(first)
        bodies = [(await written.get()).body]
        for token in later:
            await box.put_body(token)
            await asyncio.sleep(pause)
        bodies.append((await written.get()).body)
        box.close()
        await delivering
    return bodies


def test_a_token_that_no_other_follows_is_sent():
    assert asyncio.run(sent_after(b"a", 0, [b"b"])) == [b"a", b"b"]


def test_a_token_that_is_due_takes_the_held_ones_along(monkeypatch):
    monkeypatch.setattr(outbox, "_FLUSH_SECONDS", 1)
    monkeypatch.setattr(outbox, "_LINGER_SECONDS", 3600)
    assert asyncio.run(sent_after(b"a", 1.1, [b"b", b"c"])) == [b"a", b"bc"]
