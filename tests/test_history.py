"""The indexer's record of conversations, on real Redis."""

import asyncio
import uuid

import pytest

from kvmesh.v1 import conversations_pb2 as pb
from kvmesh_indexer.activity import Activity
from kvmesh_indexer.history import Aborted, History
from kvmesh_indexer.index import connect
from kvmesh_router.conversations.history import name_of
from test_index import url  # noqa: F401


@pytest.fixture
def session():
    return str(uuid.uuid4())


@pytest.fixture
async def client(url):  # noqa: F811
    redis = await connect(url)
    yield redis
    await redis.aclose()


def result(text, window=0):
    return pb.TurnResult(exchange=pb.Exchange(user=text), window=window)


async def test_a_turn_that_was_thought_dead_cannot_store(client, session):
    store, name = History(client), name_of(b"tenant", session)
    stale, fresh = (pb.Ticket(conversation=name, id=id, lease_ms=ms) for id, ms in (("a", 1), ("b", 20)))
    await store.begin(stale)
    while (await store.begin(fresh)).ahead:
        await asyncio.sleep(0.01)
    for call in (store.renew(stale), store.store(stale, result("stale"))):
        with pytest.raises(Aborted):
            await call
    await store.store(fresh, result("fresh"))
    await store.store(fresh, result("fresh"))
    assert [turn.user for turn in (await store.read(name)).turns] == ["fresh"]


async def test_a_turn_reads_only_the_window_and_a_reset_aborts_those_that_wait(client, session):
    store, name = History(client), name_of(b"", session)
    *tickets, running, waiting = (pb.Ticket(conversation=name, id=str(id), lease_ms=60_000) for id in range(7))
    for number, ticket in enumerate(tickets):
        await store.begin(ticket)
        await store.store(ticket, result(str(number), window=max(0, number - 1)))
    assert [turn.user for turn in (await store.begin(running)).conversation.turns] == ["3", "4"]
    assert await store.begin(waiting) == pb.BeginTurnResponse(ahead=1)
    await store.reset(name)
    with pytest.raises(Aborted, match="reset"):
        await store.begin(waiting)


async def test_a_conversation_counts_for_its_last_worker_until_it_has_been_idle(client, session):
    activity, (one, two) = Activity(client, session), (name_of(b"", id) for id in "12")
    for name, worker in ((one, "a"), (two, "a"), (one, "b")):
        await activity.note(name, worker)
    assert await activity.counts() == {"a": 1, "b": 1}
    assert await Activity(client, session, keep_ms=0).counts() == {}
