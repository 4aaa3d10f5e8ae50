"""Which of a request's computed tokens count as a miss, and for what reason. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from msgspec import Raw

from kvmesh.cost import Rates
from kvmesh.prefix import Tokens
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.records_pb2 import Miss
from kvmesh_worker.misses.causes import Difference
from kvmesh_worker.misses.likeness import RUN_TOKENS, Comparison, compare
from kvmesh_worker.slots import BOUNDARY_MARGIN, OPENING_TOKENS

# Unrelated prompts can have this much in common: a template's default system prompt, or the wording of a question.
_COINCIDENCE_TOKENS = 64

_REMEDIES = {
    "new": "None is needed: this prompt had not been seen, and later ones can reuse it.",
    "evicted": "These tokens were computed before, but their state is gone. If the store is full, raise --cache-size.",
    "identity": "These tokens were computed with another model or other engine settings. Go back to those to reuse "
    "that state, or let the cache fill again.",
    "unsupported": "The state of these tokens could not be kept: the engine cannot save it, it follows an image or "
    "uses a request's own adapter, or the model resumes only at checkpoints. More --slots keep more of it.",
    "cheaper_to_compute": "None is needed: the state existed, but getting it would have taken longer than computing.",
    "date": "Move the date or time to the last message, or make it coarser so that it changes less often.",
    "id": "Leave the changing id out of the prompt, or move it to the last message.",
    "tool_order": "Send the tools, and the keys of their schemas, in the same order every time.",
    "reasoning": "Send the assistant's reasoning back with the history, and use a chat template that keeps it.",
    "trimmed": "Drop old messages rarely and in large steps, so that most turns begin as the last one did.",
    "edit": "Add to the end of the conversation instead of changing it, and put what changes last.",
}


@dataclass(frozen=True)
class Facts:
    """Of a request that has run."""

    length: int
    reused: int
    # The most that a slot, the store or a peer could have provided.
    offered: int
    storable: bool
    rewinds: bool
    # The tokens that the template adds to ask for a reply.
    header: int
    # Its messages from the assistant.
    replies: int
    rates: Rates

    @property
    def computed(self) -> int:
        return self.length - self.reused

    @property
    def slack(self) -> int:
        """The end of a prompt that even its next turn need not reuse."""
        return self.header + BOUNDARY_MARGIN

    def miss(self, reason: str, start: int, end: int, cause: str | None = None) -> Miss:
        """For the tokens from `start` up to `end`."""
        seconds, remedy = self.rates.compute(start, end), _REMEDIES[cause or reason]
        return Miss(reason=reason, position=start, cause=cause, remedy=remedy, tokens=end - start, seconds=seconds)

    def dropped_reasoning(self, previous_length: int, reasoned: int) -> bool:
        """Whether reuse ended where the reply to the previous turn began, and that reply began with reasoning."""
        at_reply = abs(self.reused - previous_length) <= self.slack
        return at_reply and reasoned > OPENING_TOKENS and self.replies > 0 and self.length > previous_length


def reasoning_miss(facts: Facts, fields: Mapping[str, Raw]) -> Miss | None:
    """After `dropped_reasoning`. It needs no tokens, since with some templates it is due at every turn."""
    messages = msgspec.json.decode(fields.get("messages", b"[]"))
    index = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=None)
    # Without rewinding, a restored turn resumes before the reply however that is replayed.
    if index is None or (messages[index].get("reasoning_content") and not facts.rewinds):
        return None
    sizes = [len(msgspec.json.encode({**message, "reasoning_content": ""})) for message in messages[index:]]
    reply_tokens = max(1, facts.computed * sizes[0] // sum(sizes))
    miss = facts.miss("diverged", facts.reused, facts.reused + reply_tokens, "reasoning")
    miss.where = f"messages[{index}] (assistant)"
    return miss


@dataclass(frozen=True)
class Finding:
    """What the tokens alone tell."""

    facts: Facts
    recollection: pb.Recollection
    closest: Tokens
    comparison: Comparison

    @classmethod
    def of(cls, facts: Facts, prompt: Tokens, recollection: pb.Recollection) -> Finding:
        # A client's own template may end every prompt alike too.
        closest, ending = Tokens(recollection.closest), facts.slack if facts.header else RUN_TOKENS
        return cls(facts, recollection, closest, compare(prompt, closest, ending))

    @property
    def continues(self) -> bool:
        """Whether the prompt repeats the closest one, or is a later turn of it."""
        facts, position = self.facts, self.comparison.position
        # Two first questions may differ only in their last word.
        spare = 1 if facts.header and not facts.replies else facts.slack
        return position > OPENING_TOKENS and position >= len(self.closest) - spare

    @property
    def needs_text(self) -> bool:
        """Whether it may have diverged. A new conversation on a known system prompt ends here."""
        facts, position = self.facts, self.comparison.position
        if self.continues or position >= min(len(self.closest), facts.length - facts.slack):
            return False
        return self.comparison.overlap > 0 or (facts.replies > 0 and position > OPENING_TOKENS)

    def _is_a_change(self, difference: Difference) -> bool:
        """Whether the prompt is a changed form of the closest one, and not simply another."""
        overlap, last = self.comparison.overlap, difference.in_last_message
        if difference.after_an_exchange:
            # With worked examples before each question, the last message is another every time.
            return overlap > 0 or not last or self.recollection.later_turn
        if not overlap or (last and overlap < _COINCIDENCE_TOKENS and difference.cause != "trimmed"):
            return False
        rest = min(self.facts.length, len(self.closest)) - self.comparison.position
        return difference.cause != "edit" or 3 * overlap >= rest

    def _matters(self, start: int, end: int) -> bool:
        tokens, facts = end - start, self.facts
        large = self.continues or tokens >= _COINCIDENCE_TOKENS or 2 * tokens > facts.length
        return large and tokens > max(facts.slack, OPENING_TOKENS)

    def _why_lost(self, known: int) -> str:
        facts = self.facts
        if not facts.storable:
            return "unsupported"
        if 2 * facts.offered >= facts.reused + known:
            return "cheaper_to_compute"
        return "evicted" if facts.rewinds or self.continues else "unsupported"

    def miss(self, difference: Difference | None) -> Miss | None:
        """The reason that cost the most tokens. `difference` is given if the finding `needs_text`."""
        facts, position, misses = self.facts, self.comparison.position, []
        known, foreign = self.recollection.computed_tokens, self.recollection.foreign_tokens
        if difference and self._is_a_change(difference):
            # Where state cannot be cut, a divergence also costs the tokens back to the last checkpoint.
            start = max(facts.reused, known) if facts.rewinds else facts.reused
            if start < (end := self.comparison.reach or facts.length):
                misses.append(miss := facts.miss("diverged", start, end, difference.cause))
                miss.position = position
                miss.where = difference.part.label(private=False) if difference.part else "prompt"
        if self._matters(facts.reused, known):
            misses.append(facts.miss(self._why_lost(known), facts.reused, known))
        if self._matters(max(facts.reused, known), foreign):
            misses.append(facts.miss("identity", facts.reused, foreign))
        if misses or self.continues or 2 * facts.reused >= facts.length:
            return max(misses, key=lambda miss: miss.tokens, default=None)
        return facts.miss("new", facts.reused, facts.length)
