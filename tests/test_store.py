"""Properties of slot files and the chunk store, on seeded random input."""

import asyncio
import random
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.conversations import common_length
from harness.slot_files import Shape, slot_file
from kvmesh.prefix import Tokens, chunk_names
from kvmesh.tasks import Notifier
from kvmesh_worker.slot_file import parse as reader
from kvmesh_worker.slot_file.frame import Frame
from kvmesh_worker.slot_file.layout import UnknownLayout
from kvmesh_worker.store.chunk import Chunk, Kind
from kvmesh_worker.store.store import ChunkStore
from kvmesh_worker.store.tree import ChunkTree

NAMESPACE, CHECKPOINTED = bytes(range(16)), bytes(range(1, 17))

row_sizes = st.integers(1, 6).map(lambda elements: 2 * elements)
shapes = st.builds(
    Shape,
    version=st.sampled_from([2, 4]),
    streams=st.integers(1, 4),
    transposed=st.booleans(),
    rows=st.lists(st.tuples(row_sizes, row_sizes), min_size=1, max_size=3).map(tuple),
)
lengths = st.one_of(st.integers(1, 800), st.sampled_from([255, 256, 257, 512]))


def parse(path, data):
    path.write_bytes(data)
    with path.open("rb") as file:
        return reader.parse(file.fileno())


class Bench:
    def __init__(self, folder, quota=1 << 30, namespace=NAMESPACE):
        self.folder, self.quota, self.namespace = Path(folder), quota, namespace
        self.reopen()

    def reopen(self):
        self.store = ChunkStore(self.folder, Notifier(), quota=self.quota)

    def save(self, data, prompt_end):
        source = self.folder / "saved"
        asyncio.run(self.store.cut(self.namespace, source, parse(source, data), prompt_end))

    def restore(self, shape, tokens):
        """The file for the longest stored prefix, written over an old one, and that prefix's length."""
        target, match = self.folder / "assembled", self.store.match(self.namespace, Tokens.of(tokens))
        layout = parse(target, slot_file(shape, [1] * 40)).layout
        if match.length:
            frame = Frame(layout, Tokens.of(tokens[: match.length]), match.last.payload_bytes)
            asyncio.run(self.store.assemble(match, layout, frame, target))
        return target.read_bytes(), match.length


@given(shapes, shapes, lengths, st.integers(), st.data())
def test_cutting_and_assembling_round_trips_for_any_prefix_cell_order_and_engine(source, target, length, seed, data):
    rng, target = random.Random(seed), replace(target, rows=source.rows)
    tokens, order = rng.choices(range(1000), k=length), list(range(length))
    turn = rng.randrange(length)
    order = data.draw(st.sampled_from([order, order[turn:] + order[:turn], rng.sample(order, length)]))
    prefix = data.draw(st.integers(1, length))
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(folder)
        bench.save(slot_file(source, tokens, order, stream=rng.randrange(source.streams)), length)
        bench.reopen()
        assert bench.restore(target, [*tokens[:prefix], 1000]) == (slot_file(target, tokens[:prefix]), prefix)


@settings(max_examples=60)
@given(st.integers(), st.sampled_from([3, 8, 20, 10_000]))
def test_eviction_never_orphans_a_chunk_and_what_matches_is_right(seed, blocks):
    rng, shape, quota = random.Random(seed), Shape(), blocks * 8192
    prompts, sequences = [], [[]]
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(folder, quota)
        for _ in range(15):
            earlier = rng.choice(sequences)
            prompt = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
            prompt += rng.choices(range(3), k=rng.choice([1, 9, 100, 300]))
            sequences.append(prompt + rng.choices(range(3), k=rng.choice([0, 30])))
            prompts.append(prompt)
            bench.save(slot_file(shape, sequences[-1]), len(prompt))
            store, before = bench.store, set(bench.store.tree.chunks)

            on_disk = list(store.folder.iterdir())
            assert {file.stem for file in on_disk} == {name.hex() for name in before}
            assert sum(file.stat().st_size for file in on_disk) <= store.used_bytes <= quota
            for chunk in store.tree.chunks.values():
                assert {chunk.parent, chunk.dependency} <= {NAMESPACE, *before}
            if rng.random() < 0.3:
                bench.reopen()
                assert set(bench.store.tree.chunks) == before
            wanted = rng.choice(sequences[1:])
            data, length = bench.restore(shape, wanted)
            assert length == 0 or data == slot_file(shape, wanted[:length])
        if blocks == 10_000:
            assert [bench.restore(shape, prompt)[1] for prompt in prompts] == list(map(len, prompts))


@given(shapes, shapes, st.sampled_from([(0, 24), (100, 0), (300, 8)]), lengths, st.booleans())
def test_a_checkpoint_round_trips_between_engines_and_only_at_its_position(source, target, fixed, length, full):
    window, recurrent = fixed
    source = replace(source, window=window, recurrent=recurrent, full=full or window > 0)
    target = replace(source, version=target.version, streams=target.streams, transposed=target.transposed)
    tokens = list(range(length))
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(folder, namespace=CHECKPOINTED)
        bench.save(slot_file(source, tokens), length)
        bench.reopen()
        assert bench.restore(target, [*tokens[:-1], -5])[1] == 0
        data, restored = bench.restore(target, [*tokens, 5])
        expected = slot_file(target, tokens)
        assert (data[: len(expected)], restored) == (expected, length)
        # What follows, for a state shorter than its window, is that state again as a checkpoint of the engine's.
        assert len(parse(Path(folder) / "again", data).states) == 1 + (target.version == 4 and length <= window)


def test_checkpoints_are_thinned_but_an_edit_never_costs_much_more_than_it_must(tmp_path):
    bench, shape, tokens = Bench(tmp_path, namespace=CHECKPOINTED), Shape(recurrent=8), list(range(2000))
    for end in range(20, 2001, 20):
        bench.save(slot_file(shape, tokens[:end]), end)
    assert sum(chunk.kind != Kind.ROWS for chunk in bench.store.tree.chunks.values()) <= 15
    for edit in range(0, 2001, 10):
        assert edit - bench.store.match(CHECKPOINTED, Tokens.of(tokens[:edit])).length <= max(20, 2000 - edit)


def test_the_oldest_leaves_go_first_and_use_counts_after_a_restart(tmp_path):
    bench, shared = Bench(tmp_path, quota=4 * 8192), [0] * 256
    a, b, c, d = ([*shared, *[token] * 256] for token in (1, 2, 3, 4))
    for tokens in (a, b, c):
        bench.save(slot_file(Shape(), tokens), 512)
        time.sleep(0.02)
    bench.restore(Shape(), a)
    bench.reopen()
    bench.save(slot_file(Shape(), d), 512)
    assert [bench.restore(Shape(), tokens)[1] for tokens in (a, b, c, d)] == [512, 256, 512, 512]


def saved(tree, tokens, now):
    for chunk in tree.plan(NAMESPACE, Tokens.of(tokens), len(tokens), 1):
        tree.add(chunk, now)
    return Tokens.of(tokens)


def order_of_loss(tree, sequences, now, **rules):
    """The keys of `sequences`, in the order in which eviction cuts each one short."""
    lost = []
    while tree.evict(tree.disk_bytes - 1, (), now, **rules):
        short = (key for key, tokens in sequences.items() if tree.match(NAMESPACE, tokens).length < len(tokens))
        lost += [key for key in short if key not in lost]
    return lost


@pytest.mark.parametrize(("now", "expected"), [(200, ["one-off", "chat"]), (25, ["chat", "one-off"])])
def test_a_conversation_that_has_gone_on_outlasts_a_one_off_unless_it_is_idle_far_longer(now, expected):
    tree = ChunkTree()
    for turn in range(1, 5):
        chat = saved(tree, [1] * 512 * turn, now=10)
    one_off = saved(tree, [*[1] * 256, *[2] * 2000], now=20)
    assert order_of_loss(tree, {"chat": chat, "one-off": one_off}, now) == expected


def test_a_conversations_turns_count_after_a_restart(tmp_path):
    bench = Bench(tmp_path)
    for tokens in ([1] * 256, [1] * 512, [1] * 768, [2] * 256):
        bench.save(slot_file(Shape(), tokens), len(tokens))
    bench.reopen()
    sequences = {"chat": Tokens.of([1] * 768), "one-off": Tokens.of([2] * 256)}
    assert order_of_loss(bench.store.tree, sequences, time.time() + 1000) == ["one-off", "chat"]


@pytest.mark.parametrize(
    ("taken", "used_again", "first"), [(4000, False, "new"), (4000, True, "old"), (512, False, "old")]
)
def test_what_a_peer_has_taken_goes_first_unless_it_is_used_again_or_was_only_the_opening(taken, used_again, first):
    tree = ChunkTree()
    sequences = {"old": saved(tree, [1] * 4500, now=0), "new": saved(tree, [2] * 4500, now=50)}
    tree.mark_copied(tree.match(NAMESPACE, sequences["new"][:taken]))
    if used_again:
        tree.order.touch(tree.match(NAMESPACE, sequences["new"]).last.name, 50)
    assert order_of_loss(tree, sequences, now=100)[0] == first


def test_only_what_has_been_idle_for_longer_makes_room_for_an_inherited_chunk():
    tree = ChunkTree()
    sequences = {"old": saved(tree, [1] * 600, now=0), "new": saved(tree, [2] * 600, now=50)}
    assert order_of_loss(tree, sequences, now=100, idle_seconds=70) == ["old"]


def test_forks_and_evictions_do_not_visit_every_leaf(monkeypatch):
    tree, opening, visits = ChunkTree(), [0] * 256, []

    class Pins:
        def __contains__(self, name):
            visits.append(name)

    for number in range(2000):
        saved(tree, [*opening, *[number + 1] * 256], now=number)
    monkeypatch.setattr(Chunk, "whole", property(lambda chunk: visits.append(chunk) or True))
    (chunk,) = tree.plan(NAMESPACE, Tokens.of([*opening, *[5000] * 256]), 512, 1)
    assert not tree.replaced_by(chunk)
    evicted = tree.evict(tree.disk_bytes - 10 * chunk.disk_bytes, Pins(), now=3000)
    assert [chunk.tokens.ids()[0] for chunk in evicted] == list(range(1, 11))
    assert len(visits) < 100


def test_a_chunk_that_is_being_read_is_not_evicted(tmp_path):
    bench, old, new = Bench(tmp_path, quota=2 * 8192), [1] * 512, [2] * 512
    bench.save(slot_file(Shape(), old), 512)
    with bench.store.pinned(chunk_names(NAMESPACE, Tokens.of(old))[-1]):
        bench.save(slot_file(Shape(), new), 512)
    assert [bench.restore(Shape(), tokens)[1] for tokens in (old, new)] == [512, 0]


def test_a_purge_removes_its_namespaces_from_tree_journal_and_disk_and_spares_the_others(tmp_path):
    bench, tokens = Bench(tmp_path), list(range(600))
    bench.save(slot_file(Shape(), tokens), 600)
    store, spared, size = bench.store, set(bench.store.tree.chunks), bench.store.used_bytes
    bench.namespace = CHECKPOINTED
    for each in (tokens, [*tokens[:100], 7], [9] * 300):
        bench.save(slot_file(Shape(recurrent=8), each), len(each))
    before = store.used_bytes
    with store.pinned(store.match(CHECKPOINTED, Tokens.of(tokens)).last.name):
        assert asyncio.run(store.purge(CHECKPOINTED.__eq__)) == before - size > 0
    assert set(store.tree.chunks) == {bytes.fromhex(file.stem) for file in store.folder.iterdir()} == spared
    assert {name for name, came in store.journal.items() if came} == set(chunk_names(NAMESPACE, Tokens.of(tokens)))
    assert (store.used_bytes, store.whole_chunks) == (size, 2)


async def test_a_chunk_that_is_being_written_does_not_outlive_a_purge(tmp_path):
    store = Bench(tmp_path).store
    (chunk,) = store.tree.plan(NAMESPACE, Tokens.of([1] * 256), 256, 4)

    async def fill(writer):
        writer.write_payload([bytes(chunk.payload_bytes)])

    async def fill_and_purge(writer):
        await fill(writer)
        await store.purge(NAMESPACE.__eq__)
        assert not list(store.folder.iterdir())

    assert not await store.add(chunk, fill_and_purge)
    assert (list(store.folder.iterdir()), store.tree.chunks, store.used_bytes) == ([], {}, 0)
    assert await store.add(chunk, fill)


def test_a_passing_read_error_costs_no_chunk(tmp_path):
    bench, tokens = Bench(tmp_path), list(range(600))
    bench.save(slot_file(Shape(), tokens), 600)
    first = bench.store.folder / f"{chunk_names(NAMESPACE, Tokens.of(tokens))[0].hex()}.chunk"
    first.rename(tmp_path / "aside")
    first.mkdir()
    with pytest.raises(IsADirectoryError):
        bench.restore(Shape(), tokens)
    first.rmdir()
    (tmp_path / "aside").rename(first)
    assert bench.restore(Shape(), tokens)[1] == 600


def test_a_lost_chunk_takes_what_depends_on_it_at_the_next_start(tmp_path):
    bench, tokens = Bench(tmp_path), list(range(1000))
    bench.save(slot_file(Shape(), tokens), 1000)
    (bench.store.folder / f"{chunk_names(NAMESPACE, Tokens.of(tokens))[1].hex()}.chunk").write_bytes(b"KVMC")
    bench.reopen()
    assert (bench.restore(Shape(), tokens)[1], len(list(bench.store.folder.iterdir()))) == (256, 1)


@given(shapes, st.data())
def test_a_slot_file_must_parse_to_its_last_byte(shape, data):
    whole = slot_file(shape, [5, 6, 7])
    cut = whole[: data.draw(st.integers(0, len(whole) - 1))]
    gap, short = slot_file(shape, [5, 6, 7], order=[0, 2, 2]), slot_file(shape, [5, 6, 7], order=[0, 1])
    with tempfile.TemporaryDirectory() as folder:
        for broken in (cut, whole + b"\0", gap, short, slot_file(replace(shape, version=3), [5, 6, 7])):
            with pytest.raises(UnknownLayout):
                parse(Path(folder) / "slot", broken)


@given(shapes, st.data())
def test_a_damaged_slot_file_is_refused_or_read_but_never_crashes_the_parser(shape, data):
    damaged = bytearray(slot_file(shape, [5, 6, 7]))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with tempfile.TemporaryDirectory() as folder, suppress(UnknownLayout):
        assert len(parse(Path(folder) / "slot", damaged).tokens) == 3


@given(st.lists(st.integers(0, 2), max_size=30), st.lists(st.integers(0, 2), max_size=30))
def test_the_common_prefix_is_exact(first, second):
    one, other = ([token << 24 for token in each] for each in (first, second))
    assert Tokens.of(one).shared_with(Tokens.of(other)) == common_length(first, second)
