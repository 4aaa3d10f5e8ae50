"""Placement and a worker's own choices, on fixed rates."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvmesh.cost import Rates
from kvmesh.prefix import Tokens
from kvmesh_router.placement import WorkerFacts, longest_wait, place
from kvmesh_worker import decisions
from kvmesh_worker.decisions import Offer
from kvmesh_worker.engine import Usage
from kvmesh_worker.meter import Meter
from kvmesh_worker.slot_queue import SlotQueue, TurnedAway
from kvmesh_worker.slots import Fork, Held, Job

CPU = Rates(prefill=(0.005, 0.01), decode=0.02, save=1e-5, restore=2e-5, token_bytes=20_000)
GPU = replace(CPU, prefill=(0.0002,))
NAMESPACE = bytes(16)


def best(*fleet, prompt=4000):
    return place(fleet, fleet, prompt)[0].worker


def worker(name, rates=CPU, **facts):
    return WorkerFacts(name, NAMESPACE, rates, **facts)


def test_deeper_tokens_cost_more():
    assert CPU.compute(1000, 5000) == pytest.approx(24 * 0.005 + 3976 * 0.01)


@pytest.fixture
def meter():
    return Meter(SimpleNamespace(layout=None, probe=Usage(0, 64, 0.064), probe_bytes=0))


def test_a_worker_learns_from_peers_how_much_dearer_the_depths_are_that_it_has_not_measured(meter):
    for peer in ((1.5, 3, 4, 9), (50,), ()):
        meter.hear(peer)
    assert meter.rates.prefill == pytest.approx((0.0015, 0.003, 0.004, 0.009))
    meter.step(Usage(512, 2000, 10), computing=1)
    assert meter.depth_costs == pytest.approx((1.5, 5, 5, 9), rel=0.02)


def test_one_token_does_not_set_the_rate_of_a_depth(meter):
    meter.step(Usage(1500, 1, 0.05), computing=1)
    assert meter.rates.prefill[1] < 0.002


def test_a_link_counts_as_slow_after_a_transfer_is_given_up_but_not_after_one_late_chunk(meter):
    meter.transfer("late", 400_000, 0.1, too_slow=False)
    meter.transfer("slow", 400_000, 0.1, too_slow=True)
    assert meter.rates.links == {"slow": pytest.approx(4e6)}


def test_a_conversation_stays_with_its_idle_worker():
    assert best(worker("other"), worker("stored", stored=3840), worker("resident", resident=3840)) == "resident"
    assert best(worker("other"), worker("stored", stored=3840)) == "stored"


def test_it_moves_to_an_idle_worker_instead_of_waiting_unless_the_link_is_slow():
    busy = worker("busy", stored=3840, wait=5, running=2)
    assert best(busy, worker("idle")) == "idle"
    assert best(busy, worker("idle", replace(CPU, links={"busy": 1e6}))) == "busy"
    assert best(busy, replace(worker("idle"), namespace=b"other")) == "busy"


def test_a_fast_machine_gets_new_prompts_until_its_queue_is_too_long():
    assert best(worker("cpu"), worker("gpu", GPU, wait=10)) == "gpu"
    assert best(worker("cpu"), worker("gpu", GPU, wait=100)) == "cpu"


def test_what_would_be_displaced_counts():
    assert best(worker("unsaved", displace=2), worker("saved")) == "saved"


def test_a_conversation_is_not_moved_into_a_small_full_store_to_spare_a_short_wait():
    busy, state = worker("busy", stored=3840, wait=5, running=2), 4000 * CPU.token_bytes
    assert best(busy, worker("idle", used_bytes=2 * state, quota_bytes=2 * state)) == "busy"
    assert best(busy, worker("idle", used_bytes=state, quota_bytes=2 * state)) == "idle"
    assert best(busy, worker("idle", used_bytes=100 * state, quota_bytes=100 * state)) == "idle"


def test_a_drained_worker_is_fetched_from_but_not_chosen():
    drained, ready = worker("drained", stored=3840), worker("ready")
    (estimate,) = place([ready], [drained, ready], 4000)
    assert (estimate.worker, estimate.compute) == ("ready", pytest.approx(1.6))


def test_the_work_of_placing_grows_in_step_with_the_fleet(monkeypatch):
    weighed = []
    monkeypatch.setattr(Rates, "fetch", lambda self, peer, tokens: weighed.append(peer) or 1e-4 * tokens)
    fleet = [worker(str(number), stored=number + 1, wait=(number != 500) * 60) for number in range(1000)]
    assert best(*fleet) == "500"
    assert len(weighed) <= 10 * len(fleet)


def test_a_stored_copy_is_a_source_even_if_many_workers_are_computing_more():
    computing = [worker(str(number), computing=3900, backlog=100) for number in range(20)]
    (estimate,) = place([worker("idle")], [*computing, worker("holder", stored=3840)], 4000)
    assert estimate.compute == pytest.approx(1.6)


def test_the_longest_wait_is_where_the_next_worker_catches_up():
    fleet = [worker("holder", stored=3840, wait=0.05), worker("far", replace(CPU, links={"holder": 20e6}))]
    limit = longest_wait(place(fleet, fleet, 4000))
    assert best(replace(fleet[0], wait=limit - 0.01), fleet[1]) == "holder"
    assert best(replace(fleet[0], wait=limit + 0.01), fleet[1]) == "far"


def test_a_prefix_being_computed_is_waited_for_unless_computing_is_clearly_sooner():
    offer = Offer(4000, seconds=CPU.compute(0, 4000), computing=True, peer="leader")
    assert decisions.gain(offer, 0, 0, CPU) > 0
    assert decisions.gain(offer, 0, 0, GPU) == 0
    assert decisions.gain(offer, 0, 0, replace(CPU, links={"leader": 1e6})) == 0


def held(*tokens, **fields):
    return Held(NAMESPACE, Tokens.of(list(tokens)), prompt_end=len(tokens), **fields)


@pytest.mark.parametrize("storable", [True, False])
def test_a_side_request_takes_the_slot_that_is_cheapest_to_lose(storable):
    chat, title = held(*range(3000), storable=storable), held(0, 1, 9, storable=storable)
    side = Tokens.of([0, 1, 2, 3, 7, 7, 7])
    assert decisions.choose_slot([(chat, 60), (title, 1)], NAMESPACE, side, 0, CPU) == 1
    assert decisions.choose_slot([(title, 1), (chat, 60)], NAMESPACE, Tokens.of(list(range(3050))), 0, CPU) == 1


def test_a_save_must_be_worth_the_requests_that_it_stalls():
    chat = held(*range(50_000), storable=True, saved=49_900)
    assert decisions.saves(49_900, 50_000, CPU, stalled=1)
    assert not decisions.saves(49_900, 50_000, CPU, stalled=4)
    assert not decisions.saves(49_900, 50_000, GPU, stalled=1)
    assert not decisions.saves_in_passing(chat, CPU, stalled=1)
    assert decisions.saves_in_passing(replace(chat, saved=0), CPU, stalled=1)


def test_a_first_turn_is_not_saved_if_that_takes_about_as_long_as_computing_it():
    slow_save = replace(CPU, save=0.0045)
    assert not decisions.saves(3, 1000, slow_save, stalled=1)
    assert decisions.saves(100, 1000, slow_save, stalled=1)
    assert decisions.saves(3, 1000, CPU, stalled=1)


def test_a_long_prompt_gives_way_to_a_short_one_but_not_for_ever():
    long, short = (Job(NAMESPACE, Tokens.of([0] * length)) for length in (4000, 100))

    def pause(job, now=10):
        return decisions.giving_way(job, [long, short], CPU, now)

    assert (pause(long), pause(short)) == (CPU.compute(0, 4000) / 2, 0)
    # A reply that is not streamed is taken to have begun when it should have.
    short.asked = 10
    assert 0.5 < pause(long) < 1
    assert pause(long, now=11) == 0
    short.asked, long.gave_way = None, CPU.compute(0, 4000) / 2
    assert pause(long) == 0
    long.reused, long.done, long.gave_way = 3000, 3000, 0
    assert pause(long) == CPU.compute(3000, 4000) / 2
    short.replying_since = 9
    assert pause(long) == 0


def test_a_prompt_stays_out_of_the_batch_of_a_stream_that_is_about_to_begin():
    first = Job(NAMESPACE, Tokens.of([0] * 200), asked=10, streams=True)
    second = Job(NAMESPACE, Tokens.of([1] * 200))

    def pause(ahead=first, job=second, rates=CPU, now=10):
        return decisions.staying_behind(job, [ahead, job], rates, now)

    assert CPU.compute(0, 200) < pause() < 3 * CPU.compute(0, 200)
    assert pause(now=13) == pause(replace(first, replying_since=10)) == pause(replace(first, asked=None)) == 0
    # Nobody sees a first token that is not streamed, and prompts that take no time are better batched.
    assert pause(replace(first, streams=False)) == pause(rates=GPU) == 0
    assert pause(job=replace(second, done=150)) == 0


def test_a_prefix_that_many_wait_for_goes_before_a_shorter_prompt():
    shared, other = (Job(NAMESPACE, Tokens.of([0] * length)) for length in (1000, 600))
    shared.forks = [Fork(shared.prompt)] * 2
    assert decisions.giving_way(shared, [shared, other], CPU, 0) == 0 < decisions.giving_way(other, [shared], CPU, 0)


def test_peers_are_not_asked_about_a_quick_turn_whose_previous_one_is_here():
    assert not decisions.asks_peers(4000, 4200, 4005, GPU)
    assert decisions.asks_peers(4000, 4200, 4005, CPU)
    assert decisions.asks_peers(3840, 4200, 4005, GPU)
    assert decisions.asks_peers(4000, 4200, 0, GPU)


def test_steps_keep_to_the_engines_batches_and_stop_at_forks():
    assert decisions.step_end(100, 611, [], CPU) is None
    assert decisions.step_end(100, 5000, [], CPU) == 612
    assert decisions.step_end(100, 5000, [], GPU) == 100 + 9 * 512
    assert decisions.step_end(100, 5000, [50, 400, 900], GPU) == 400


async def test_the_queue_serves_the_oldest_first_and_survives_those_who_leave():
    queue, served = SlotQueue(1), []

    async def request(arrived, patience=60):
        async with queue.turn(arrived, patience, lambda: None):
            served.append(arrived)
            await asyncio.sleep(0)

    async with queue.turn(0, 60, lambda: None):
        tasks = {arrived: asyncio.create_task(request(arrived)) for arrived in (4, 2, 5, 1, 3)}
        with pytest.raises(TimeoutError):
            await request(0.5, patience=0.01)
        tasks[3].cancel()
    # Its turn has just been granted.
    tasks[1].cancel()
    await asyncio.wait(tasks.values())
    assert (served, queue.free, len(queue)) == ([2, 4, 5], 1, 0)
    queue.close()
    with pytest.raises(TurnedAway):
        await request(6)


async def test_a_tenant_with_many_requests_does_not_hold_another_up():
    queue, served = SlotQueue(1), []

    async def request(arrived, tenant):
        async with queue.turn(arrived, 60, lambda: None, tenant):
            served.append(tenant)
            await asyncio.sleep(0)

    await asyncio.gather(*(request(arrived, bytes([tenant])) for arrived, tenant in enumerate(b"aaaaabb")))
    assert b"".join(served) == b"ababaaa"


async def test_a_request_for_every_slot_is_not_starved():
    queue, served = SlotQueue(2), []

    async def request(arrived, tenant, everything=False):
        async with queue.turn(arrived, 60, lambda: None, tenant, everything=everything):
            served.append((tenant, queue.free))
            await asyncio.sleep(0)

    await asyncio.gather(*(request(n, b"a", True) if n == 10 else request(n, b"b") for n in range(20)))
    assert (served[2], queue.free) == ((b"a", 0), 2)


def test_a_slot_is_saved_ahead_only_if_running_replies_hardly_pause():
    rates, long = Rates((1e-3,), 0.01, 1e-5, 1e-5, 1000), Held(b"n", Tokens.of([1] * 100), unknown=99_900)
    assert [decisions.saves_ahead(long, rates, stalled=running) for running in (0, 1)] == [True, False]
    assert decisions.saves_ahead(Held(b"n", long.tokens), rates, stalled=4)
