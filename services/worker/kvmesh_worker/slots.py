"""What the worker knows of its engine's slots.

Throughout, `wanted` is a prompt without its last token, which the engine always computes.
"""

import asyncio
import time
from dataclasses import dataclass, field, replace

from kvmesh.cost import Rates
from kvmesh.prefix import Name, Tokens, rewinds

# A turn's checkpoint lies this far before its generation header, which some settings make longer.
BOUNDARY_MARGIN = 4
# Unrelated prompts have about this much in common: the template's first tokens, and a word or two.
OPENING_TOKENS = 16


@dataclass(frozen=True)
class Held:
    """A slot's content. The engine does not tell which tokens it generated, so those are only counted until a save."""

    # Empty if nothing in the slot may be reused.
    namespace: Name = b""
    tokens: Tokens = field(default_factory=Tokens)
    # Tokens that follow the known ones.
    unknown: int = 0
    # Where the last prompt ended. Beyond the known tokens if that prompt was never rendered.
    prompt_end: int = 0
    # How much of that prompt the next turn is sure to repeat; 0 if no reply followed it.
    boundary: int = 0
    # Leading tokens that have been saved.
    saved: int = 0
    storable: bool = False
    # For state that does not rewind: where the engine has a checkpoint of its own, and below where it has nothing.
    mark: int = 0
    floor: int = 0
    # The last request's turn, and whether that request went beyond all that had been computed before.
    turn: bytes = b""
    frontier: bool = False

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unknown

    @property
    def unsaved(self) -> int:
        return self.length - self.saved if self.storable else 0

    def shared(self, namespace: Name, wanted: Tokens) -> int:
        return self.tokens.shared_with(wanted) if namespace == self.namespace else 0

    def usable(self, namespace: Name, wanted: Tokens) -> int:
        """Tokens that need not be computed, supposing that a prompt with all the known ones has the rest too."""
        shared = self.shared(namespace, wanted)
        reach = self.length if namespace == self.namespace and shared == len(self.tokens) else shared
        if rewinds(namespace):
            return min(reach, len(wanted))
        if reach == self.length <= len(wanted):
            return reach
        return self.mark if self.mark <= shared else 0

    def continued_by(self, namespace: Name, wanted: Tokens) -> bool:
        """Whether this is the next turn of the conversation in the slot, so that running it loses nothing."""
        repeated = min(self.boundary + BOUNDARY_MARGIN if self.boundary else self.prompt_end, len(self.tokens))
        return (
            namespace == self.namespace
            and len(wanted) >= self.prompt_end
            and self.shared(namespace, wanted) >= repeated
        )

    def surviving(self, namespace: Name, prompt: Tokens) -> Held:
        """What is certain to stay in the slot once the prompt runs in it."""
        if namespace != self.namespace or not rewinds(namespace):
            return Held()
        tokens = self.tokens[: self.shared(namespace, prompt)]
        saved = min(self.saved, len(tokens))
        return replace(self, tokens=tokens, unknown=0, prompt_end=len(tokens), boundary=0, saved=saved, turn=b"")


@dataclass(eq=False)
class Fork:
    """Another request waits for this prefix to be saved."""

    tokens: Tokens
    reached: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False)
class Job:
    """The request that has leased a slot."""

    namespace: Name
    # Empty if it was not rendered, or cannot be stored.
    prompt: Tokens = field(default_factory=Tokens)
    # The last position of the prompt at which its state can be saved for others.
    limit: int = 0
    # Prompt tokens that were in the slot before the first step, that are now, and that will be after the running step.
    reused: int = 0
    done: int = 0
    step_end: int = 0
    reply_seconds: float = 0
    # Whether it will still pause between steps, where the slot can be saved.
    pauses: bool = False
    forks: list[Fork] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    # When the engine was asked for the reply, and when that began.
    asked: float | None = None
    replying_since: float | None = None
    streams: bool = False
    # Seconds for which it has held its steps back.
    gave_way: float = 0

    def coming(self, namespace: Name, wanted: Tokens) -> int:
        """How much of another prompt the slot can be saved with, later in this job."""
        shared = min(self.limit, self.prompt.shared_with(wanted)) if namespace == self.namespace else 0
        return shared if rewinds(namespace) or shared == self.limit or (self.pauses and shared >= self.step_end) else 0

    def prompt_seconds(self, rates: Rates) -> float:
        return 0 if self.replying_since else rates.compute(self.done, len(self.prompt))

    def seconds_left(self, rates: Rates) -> float:
        replied = time.monotonic() - self.replying_since if self.replying_since else 0
        # A reply that is already longer than expected is likely to go on for a while.
        return self.prompt_seconds(rates) + max(self.reply_seconds - replied, replied / 2)


@dataclass(eq=False)
class Slot:
    id: int
    held: Held = field(default_factory=Held)
    job: Job | None = None
    used: float = field(default_factory=time.monotonic)
    # Held for a whole lease, and for a save of an idle slot: the engine takes one step a slot at a time.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
