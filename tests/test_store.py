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
from kvmesh_worker import slot_file as reader
from kvmesh_worker.store.store import ChunkStore

NAMESPACE = bytes(range(16))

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
    def __init__(self, folder, quota=1 << 30):
        self.folder, self.quota = Path(folder), quota
        self.reopen()

    def reopen(self):
        self.store = ChunkStore(self.folder, Notifier(), quota=self.quota)

    def save(self, data, prompt_end):
        source = self.folder / "saved"
        asyncio.run(self.store.cut(NAMESPACE, source, parse(source, data), prompt_end))

    def restore(self, shape, tokens):
        """The file for the longest stored prefix, written over an old one, and that prefix's length."""
        target, match = self.folder / "assembled", self.store.match(NAMESPACE, Tokens.of(tokens))
        layout = parse(target, slot_file(shape, [1] * 40)).layout
        if match.length:
            asyncio.run(self.store.assemble(match, layout, Tokens.of(tokens), target))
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


def test_a_chunk_that_is_being_read_is_not_evicted(tmp_path):
    bench, old, new = Bench(tmp_path, quota=2 * 8192), [1] * 512, [2] * 512
    bench.save(slot_file(Shape(), old), 512)
    with bench.store.pinned(chunk_names(NAMESPACE, Tokens.of(old))[-1]):
        bench.save(slot_file(Shape(), new), 512)
    assert [bench.restore(Shape(), tokens)[1] for tokens in (old, new)] == [512, 0]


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
            with pytest.raises(reader.UnknownLayout):
                parse(Path(folder) / "slot", broken)


@given(shapes, st.data())
def test_a_damaged_slot_file_is_refused_or_read_but_never_crashes_the_parser(shape, data):
    damaged = bytearray(slot_file(shape, [5, 6, 7]))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with tempfile.TemporaryDirectory() as folder, suppress(reader.UnknownLayout):
        assert len(parse(Path(folder) / "slot", damaged).tokens) == 3


@given(st.lists(st.integers(0, 2), max_size=30), st.lists(st.integers(0, 2), max_size=30))
def test_the_common_prefix_is_exact(first, second):
    one, other = ([token << 24 for token in each] for each in (first, second))
    assert Tokens.of(one).shared_with(Tokens.of(other)) == common_length(first, second)
