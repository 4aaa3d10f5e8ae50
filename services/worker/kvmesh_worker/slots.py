"""What the worker knows of its engine's slots."""

import asyncio
import time
from dataclasses import dataclass, field, replace

from kvmesh.cost import Rates
from kvmesh.prefix import Name, Tokens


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
    # Leading tokens that have been saved.
    saved: int = 0
    storable: bool = False
    # The last request's turn, and whether that request went beyond all that had been computed before.
    turn: bytes = b""
    frontier: bool = False

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unknown

    @property
    def unsaved(self) -> int:
        return self.length - self.saved if self.storable else 0

    def shared(self, namespace: Name, prompt: Tokens) -> int:
        return self.tokens.shared_with(prompt) if namespace == self.namespace else 0

    def usable(self, namespace: Name, prompt: Tokens) -> int:
        """Tokens of the prompt that it holds, supposing that a prompt with all the known ones has the rest too."""
        shared = self.shared(namespace, prompt)
        covered = namespace == self.namespace and shared == len(self.tokens)
        return max(0, min(self.length if covered else shared, len(prompt) - 1))

    def continued_by(self, namespace: Name, prompt: Tokens) -> bool:
        """Whether the prompt is the next turn of the conversation in the slot, so that running it loses nothing."""
        known = min(self.prompt_end, len(self.tokens))
        return namespace == self.namespace and len(prompt) > self.prompt_end and self.shared(namespace, prompt) >= known

    def cut_to(self, length: int) -> "Held":
        tokens = self.tokens[:length]
        return replace(self, tokens=tokens, unknown=0, prompt_end=len(tokens), saved=min(self.saved, length), turn=b"")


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
    prompt: Tokens
    # Prompt tokens that are in the slot, and will be after the running step.
    done: int
    step_end: int
    reply_seconds: float
    # Whether it will still pause between steps, where the slot can be saved.
    pauses: bool
    forks: list[Fork] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    replying_since: float | None = None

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
