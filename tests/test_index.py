"""The index, on a single Redis and on a three-node Redis Cluster."""

import asyncio
import os

import pytest
from redis import Redis as Client

from harness.processes import Redis, eventually, free_port
from kvmesh.prefix import Tokens, chunk_names
from kvmesh.v1 import indexer_pb2 as pb
from kvmesh_indexer.index import Index, StaleEpoch, connect

NAMES = chunk_names(bytes(16), Tokens.of(list(range(256 * 40))))
PROMPT = b"".join(NAMES)


@pytest.fixture(scope="module", params=["single", "cluster"])
def url(request, start_for_module, redis_program, tmp_path_factory):
    if request.param == "single":
        return start_for_module(Redis(redis_program, tmp_path_factory.mktemp("redis"))).ready().url
    buses, nodes = [free_port() for _ in range(3)], []
    for bus in buses:
        options = ("--cluster-enabled", "yes", "--cluster-port", bus)
        nodes.append(start_for_module(Redis(redis_program, tmp_path_factory.mktemp("node"), *options)).ready())
    clients = [Client.from_url(node.url, decode_responses=True) for node in nodes]
    for client, span in zip(clients, [(0, 5460), (5461, 10922), (10923, 16383)], strict=True):
        client.execute_command("CLUSTER", "ADDSLOTSRANGE", *span)
        client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
    eventually(lambda: all(client.cluster("INFO")["cluster_state"] == "ok" for client in clients))
    return nodes[0].url


@pytest.fixture
async def index(url):
    redis = await connect(url)
    # Each token is another fleet, whose keys land on another node.
    yield Index(redis, os.urandom(8).hex())
    await redis.aclose()


def publication(worker, *, epoch=1, lease_ms=60_000, **fields):
    tiers = {
        tier: pb.NameChanges(added=b"".join(NAMES[: fields.pop(tier, 0)]))
        for tier in ("stored", "resident", "computing")
    }
    return pb.PublishRequest(
        worker=pb.Member(id=worker, address=f"{worker}:1", epoch=epoch), lease_ms=lease_ms, **tiers, **fields
    )


async def found(index, names=PROMPT):
    candidates = await index.lookup(names)
    return [
        (c.worker.id, *(n // 256 for n in (c.tokens.stored, c.tokens.resident, c.tokens.computing))) for c in candidates
    ]


async def test_candidates_come_longest_first_and_a_slot_before_a_store(index):
    for worker, fields in {
        "a": {"stored": 7},
        "b": {"stored": 2, "resident": 7},
        "c": {"computing": 30},
        "d": {},
    }.items():
        await index.publish(publication(worker, **fields))
    assert await found(index) == [("c", 0, 0, 30), ("b", 2, 7, 0), ("a", 7, 0, 0)]
    assert [worker.address for worker in await index.workers()] == ["a:1", "b:1", "c:1", "d:1"]


async def test_every_length_is_found_exactly(index):
    for held in range(1, 41):
        await index.publish(publication("a", stored=held))
        assert await found(index) == [("a", held, 0, 0)]
        assert await found(index, PROMPT[: 16 * 9] + bytes(160)) == [("a", min(held, 9), 0, 0)]
    assert await found(index, b"") == await found(index, bytes(16)) == []


async def test_removed_chunks_stop_counting(index):
    await index.publish(publication("a", stored=10))
    request = publication("a")
    request.stored.removed = b"".join(NAMES[4:10])
    assert (await index.publish(request)).chunks.stored == 4
    assert await found(index) == [("a", 4, 0, 0)]


async def test_a_large_publication_is_taken_whole(index):
    request = publication("a")
    request.stored.added = os.urandom(16 * 20_001)
    assert (await index.publish(request)).chunks.stored == 20_001


async def test_a_dead_workers_entries_stop_counting(index):
    await index.publish(publication("a", stored=10, lease_ms=20))
    await asyncio.sleep(0.1)
    assert await found(index) == await index.workers() == []
    assert (await index.publish(publication("a"))).chunks.stored == 0


async def test_a_restart_drops_the_old_entries_and_shuts_the_old_start_out(index):
    await index.publish(publication("a", stored=10, resident=10))
    await index.publish(publication("a", stored=3, epoch=2))
    with pytest.raises(StaleEpoch):
        await index.publish(publication("a", stored=10))
    await index.withdraw(pb.Member(id="a", epoch=1))
    assert await found(index) == [("a", 3, 0, 0)]
    await index.withdraw(pb.Member(id="a", epoch=2))
    assert await index.workers() == []


async def test_of_workers_that_claim_one_prompt_together_exactly_one_sees_no_other(index):
    answers = await asyncio.gather(*(index.publish(publication(name, computing=40, lookup=PROMPT)) for name in "abcd"))
    assert sorted(len(answer.candidates) for answer in answers) == [0, 1, 2, 3]
