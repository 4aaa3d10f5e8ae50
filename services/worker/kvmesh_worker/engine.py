"""The seam between a worker and whatever computes its tokens."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec

from kvmesh.prefix import Name, Tokens
from kvmesh_worker.slot_file import Layout

Emit = Callable[[bytes], Awaitable[None]]


class EngineDown(Exception):
    """The engine died or cannot be reached."""


class StateRefused(Exception):
    """The engine is alive, but a save or restore failed."""


@dataclass(frozen=True)
class Request:
    """One choice of an OpenAI chat or completion request. Values stay exactly as the client wrote them."""

    chat: bool
    fields: Mapping[str, msgspec.Raw]

    def flag(self, name: str) -> bool:
        """Whether a field is there, and is not null, false or 0."""
        return bytes(self.fields.get(name, b"null")) not in (b"null", b"false", b"0")

    @property
    def max_tokens(self) -> int | None:
        values = (bytes(self.fields.get(name, b"")) for name in ("n_predict", "max_completion_tokens", "max_tokens"))
        return next((int(value) for value in values if value.isdigit()), None)


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    # Images or audio, for which the tokens are only placeholders.
    media: bool = False


@dataclass(frozen=True)
class Usage:
    """The engine's own account of one step."""

    reused: int
    computed: int
    compute_seconds: float
    generated: int = 0
    generate_seconds: float = 0

    def after(self, earlier: "Usage | None") -> "Usage":
        """This step together with the earlier ones of its request, whose tokens were computed for it, not reused."""
        if not earlier:
            return self
        reused = min(self.reused, earlier.reused)
        seconds = self.compute_seconds + earlier.compute_seconds
        return Usage(reused, self.reused + self.computed - reused, seconds, self.generated, self.generate_seconds)


@dataclass(frozen=True)
class EngineFacts:
    pid: int
    model: str
    slots: int
    # Tokens a slot.
    context: int
    namespace: Name
    renderer: Name
    # None if the state cannot be cut into chunks.
    layout: Layout | None
    # Whether the engine survives a prompt that equals what a slot holds.
    survives_repeats: bool
    # A first measurement of its speed.
    probe: Usage


class Engine(Protocol):
    """One run of an engine. The caller has at most one step outstanding on a slot.

    A step returns, raises or gives in to cancellation only when its slot is idle again. Any step may raise
    EngineDown; `render`, `prefill` and `generate` raise ApiError for a request that the engine refuses.
    """

    @property
    def facts(self) -> EngineFacts: ...

    def namespace_of(self, request: Request) -> Name:
        """The engine's namespace, or another if the request changes how state is computed."""

    async def render(self, request: Request) -> Prompt:
        """The tokens that `generate` would run on. Uses no slot."""

    async def prefill(self, slot: int, tokens: Tokens, *, reuse: bool) -> Usage:
        """Leaves the slot holding exactly `tokens`. Without `reuse`, nothing that it held is used."""

    async def generate(self, slot: int, request: Request, emit: Emit, *, reuse: bool, earlier: Usage | None) -> Usage:
        """Emits the reply, in which the counts include the `earlier` steps, and returns this step's own.

        The slot then holds the prompt and all generated tokens but the last.
        """

    async def save(self, slot: int, file: Path) -> float:
        """Writes the slot's state over `file`, in the slot folder, and returns the seconds that it took."""

    async def restore(self, slot: int, file: Path) -> float:
        """The reverse of `save`. After StateRefused the slot is empty."""

    async def failed(self) -> str:
        """Returns, with the reason, once the engine has died or hangs."""
