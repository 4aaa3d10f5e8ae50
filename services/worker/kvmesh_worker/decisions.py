"""A worker's choices, as pure functions of the cost model: which slot, when to save, and when to wait for state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvmesh.cost import Rates
from kvmesh.prefix import Name, Tokens
from kvmesh_worker.slots import OPENING_TOKENS, Held, Job

# The chance that a slot's state is lost, or wanted by another request, before the engine is next idle.
_LOSS_CHANCE = 0.02
# llama.cpp computes 512 tokens at a time, so steps of that size are batched as a single request would be.
_STEP_TOKENS = 512
_STEP_SECONDS = 1.0
# How much later than its prompt's time a reply may begin.
_REPLY_SLACK_SECONDS = _STEP_SECONDS / 4
# What running replies may lose, in all, to a save that could have waited.
_LONGEST_PAUSE = 0.25
# Of the time to compute a prompt's new tokens: the most that it waits for shorter ones.
_GIVING_WAY_SHARE = 0.5
# A shorter prompt gains more from sharing a batch than it costs the others in it.
_OWN_BATCH_SECONDS = 0.1
# Many prompts are never followed by a second turn.
_SECOND_TURN_CHANCE = 0.5
# That a peer has the new part of a conversation's next turn.
_NEWS_CHANCE = 0.02
# What a call to the engine or to another service costs, which the rates leave out.
_CALL_SECONDS = 0.002


def return_chance(idle_seconds: float) -> float:
    """That a conversation goes on after such a pause."""
    return 1 / (1 + idle_seconds / 300)


def displace_seconds(held: Held, rates: Rates) -> float:
    return _CALL_SECONDS + rates.saving(held.length) if held.unsaved else 0


def choose_slot(free: Sequence[tuple[Held, float]], namespace: Name, wanted: Tokens, stored: int, rates: Rates) -> int:
    """The index of the cheapest of the free slots, each given with its idle seconds.

    `stored` tokens of the prompt could be restored into any of them. Ties go to the first, since neighbouring slots
    decode in one pass.
    """

    def seconds(held: Held, idle: float) -> float:
        usable = held.usable(namespace, wanted)
        start = rates.compute(usable, len(wanted))
        if stored > usable:
            start = min(start, rates.restoring(stored) + rates.compute(stored, len(wanted)))
        if held.continued_by(namespace, wanted):
            return start
        return_trip = rates.restoring(held.length) if held.storable else rates.compute(usable, held.length)
        return start + displace_seconds(held, rates) + return_chance(idle) * return_trip

    return min(range(len(free)), key=lambda index: seconds(*free[index]))


def saves(kept: int, length: int, rates: Rates, *, stalled: int) -> bool:
    """Whether to save a slot whose tokens beyond `kept` are about to be lost. A save stalls every running request."""
    doubtful = (1 - _SECOND_TURN_CHANCE) * rates.compute(kept, length) if kept <= OPENING_TOKENS else 0
    return kept < length and rates.worth(kept, length) - doubtful > rates.saving(length) * stalled


def saves_in_passing(held: Held, rates: Rates, *, stalled: int) -> bool:
    """Whether to save a slot that is in no danger yet, while the engine has other work."""
    at_risk = _LOSS_CHANCE * rates.compute(held.saved, held.length)
    return held.storable and at_risk > rates.saving(held.length) * stalled


def saves_ahead(held: Held, rates: Rates, *, stalled: int) -> bool:
    """Whether to save the slot that the next request is likely to take, so that its first token need not wait."""
    return rates.saving(held.length) * stalled < _LONGEST_PAUSE


def cut_delay(held: Held, save_seconds: float) -> float:
    """The longest that the new rows of a slot, once saved, wait to be stored while a prompt is being computed.

    Storing takes a core from the engine, which a much longer prompt hardly notices. Until then a crash loses them.
    """
    return min(10, 10 * save_seconds * held.unsaved / held.length)


def step_end(done: int, limit: int, stops: Sequence[int], rates: Rates) -> int | None:
    """Where to pause next in a prompt, up to `limit`, or None if the rest is computed together with the reply."""
    batches = max(1, int(_STEP_SECONDS / rates.compute(done, done + _STEP_TOKENS)))
    end = done + _STEP_TOKENS * min(batches, (limit - done) // _STEP_TOKENS)
    return min((stop for stop in (end, *stops) if done < stop <= limit), default=None)


def giving_way(job: Job, jobs: Sequence[Job], rates: Rates, now: float) -> float:
    """Seconds for which a prompt holds its next step back for shorter ones, unless they begin to reply sooner.

    The engine takes a call only between batches, so their save, restore and prompt would each wait for a whole step.
    """

    def delay(each: Job) -> float:
        return each.prompt_seconds(rates) / (1 + len(each.forks))

    def expected_in(each: Job) -> float:
        # A reply that is not streamed does not show when it begins.
        return each.asked + _REPLY_SLACK_SECONDS + each.prompt_seconds(rates) - now if each.asked else math.inf

    shorter = (each for each in jobs if not each.replying_since and delay(each) < delay(job))
    allowance = _GIVING_WAY_SHARE * rates.compute(job.reused, len(job.prompt)) - job.gave_way
    return max(0, min(allowance, max(map(expected_in, shorter), default=0)))


def staying_behind(job: Job, jobs: Sequence[Job], rates: Rates, now: float) -> float:
    """Seconds for which the end of a prompt waits for streams that the engine has, unless they begin sooner.

    In one batch with them it would be done no sooner, and they later.
    """
    own = job.prompt_seconds(rates)
    ahead = [each for each in jobs if each.streams and not each.replying_since and each.prompt_seconds(rates) < 2 * own]
    # Generous, since their first token ends the wait.
    due = (each.asked + _REPLY_SLACK_SECONDS + 2 * each.prompt_seconds(rates) for each in ahead if each.asked)
    return max([now, *due]) - now if own > _OWN_BATCH_SECONDS else 0


@dataclass(frozen=True)
class Offer:
    """A prefix that a slot or a peer can provide in `seconds`."""

    tokens: int
    seconds: float = 0
    computing: bool = False
    peer: str = ""
    # Where the peer has seen the tokens part from another prompt.
    fork: int = 0


def asks_peers(have: int, length: int, previous_turn: int, rates: Rates) -> bool:
    """Whether to ask the fleet about a prompt, whose previous turn had that many tokens if it is known.

    Beyond that turn a peer seldom has anything, so the question must cost little beside what it could save.
    """
    return not 0 < previous_turn <= have + OPENING_TOKENS or _NEWS_CHANCE * rates.compute(have, length) > _CALL_SECONDS


def gain(offer: Offer, resident: int, stored: int, rates: Rates) -> float:
    """Seconds won by taking the offer, when the chosen slot and the store hold that many tokens. 0: compute."""
    have = max(resident, stored)
    if offer.tokens <= have:
        return 0
    moving = rates.restoring(offer.tokens) - (rates.restoring(stored) if stored > resident else 0)
    if offer.peer:
        moving += rates.fetch(offer.peer, offer.tokens - stored)
    won = rates.worth(have, offer.tokens) - moving
    if offer.computing:
        return max(0, won) if rates.waits_for(offer.seconds, have, offer.tokens) else 0
    return max(0, won - offer.seconds)


def patience(offer: Offer, have: int, rates: Rates) -> float:
    """How long to wait for an offer before computing after all."""
    worth = rates.worth(have, offer.tokens)
    # Deep prompts take several times as long as rates measured on shallow ones predict.
    return 5 * max(worth, offer.seconds) + 30 if offer.computing else worth + 0.25
