"""Seeded conversations, and what "only its new tokens" and "matches a cold run" mean."""

import json
import random

WORDS = [
    *("the", "river", "harbour", "lantern", "stone", "garden", "winter", "signal", "copper", "meadow", "engine"),
    *("window", "letter", "market", "silver", "morning", "station", "thunder", "island", "orchard", "paper"),
    *("valley", "candle", "bridge", "forest", "answer", "under", "over", "between", "and", "of"),
]

# Two cold runs of the tiny models, batched differently, agree to 0.003; a wrong chunk moves them by 0.05 or more.
COLD_TOLERANCE = 0.015
SPARE_TOKENS = 8
WITH_LOGPROBS = {"logprobs": True, "top_logprobs": 10}


def text(seed, words):
    """About three tokens a word on the tiny models."""
    return " ".join(random.Random(str(seed)).choices(WORDS, k=words))


def user(seed, words=20):
    return {"role": "user", "content": text(seed, words)}


def system(seed, words):
    return {"role": "system", "content": text(seed, words)}


def common_length(first, second):
    return next(
        (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def computed(reply):
    return reply["timings"]["prompt_n"]


def reused(reply):
    return reply["timings"]["cache_n"]


def events(response):
    """The data of each event, parsed unless it is [DONE]."""
    for line in response.iter_lines():
        if line.startswith("data: "):
            yield line[6:] if line == "data: [DONE]" else json.loads(line[6:])


def distance(first, second):
    """The largest difference between two replies' log-probabilities for the likeliest first tokens."""
    one, other = (
        {top["id"]: top["logprob"] for top in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]}
        for reply in (first, second)
    )
    floor = min(other.values())
    return max(abs(one[token] - other.get(token, floor)) for token in list(one)[:5])


def matches_cold_run(reply, messages, bare, **fields):
    return distance(reply, bare.cold(messages, max_tokens=1, **fields, **WITH_LOGPROBS)) < COLD_TOLERANCE


class Ledger:
    """Remembers every sequence that was evaluated, and so knows how many tokens of a prompt are new."""

    def __init__(self, bare):
        self.bare = bare
        self.sequences = []

    def new_tokens(self, prompt):
        return len(prompt) - max((common_length(prompt, seen) for seen in self.sequences), default=0)

    def unique_tokens(self, sequences):
        ordered = sorted(sequences)
        return sum(len(b) - common_length(a, b) for a, b in zip([[], *ordered], ordered, strict=False))

    def turn(self, server, messages, *, spare=SPARE_TOKENS, **fields):
        """Runs a turn, appends its reply to `messages`, and checks that only new tokens were computed."""
        prompt = self.bare.tokens(messages)
        new = self.new_tokens(prompt)
        reply = server.chat(messages, **{"max_tokens": 32, **WITH_LOGPROBS, **fields})
        choice = reply["choices"][0]
        assert reused(reply) + computed(reply) == reply["usage"]["prompt_tokens"] == len(prompt)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == reused(reply)
        assert new <= computed(reply), "the count hides tokens that were computed"
        assert spare is None or computed(reply) <= new + spare, f"{computed(reply)} computed, {new} new"
        self.sequences.append(prompt + [token["id"] for token in choice["logprobs"]["content"]][:-1])
        messages.append({"role": "assistant", "content": choice["message"]["content"]})
        return reply
