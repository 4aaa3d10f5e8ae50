"""The seam between a worker and whatever computes its tokens."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import msgspec

from kvmesh.errors import BadRequest, EngineRefusal
from kvmesh.prefix import Name, Tokens, digest
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker.slot_file.layout import Layout

Emit = Callable[[bytes], Awaitable[None]]


class EngineDown(Exception):
    """The engine died or cannot be reached."""


class StateRefused(Exception):
    """The engine is alive, but a save or restore failed."""


class SlotTaken(StateRefused):
    """A shared engine has given the slot to another request. It is among the `lost_slots` from then on."""

    def __str__(self) -> str:
        return "the server has given the slot to another request"


@dataclass(frozen=True)
class Request:
    """A request for one choice. Values stay exactly as the client wrote them."""

    endpoint: pb.Endpoint.ValueType
    fields: Mapping[str, msgspec.Raw]
    # What `render` made of it, if that is known already.
    prompt: Prompt | None = None
    # Stands for its tenant and salt.
    scope: bytes = b""

    @classmethod
    def of(cls, message: pb.GenerateRequest | pb.RenderRequest) -> Request:
        return replace(cls.decode(message.endpoint, message.body), scope=digest(message.tenant, message.salt))

    @classmethod
    def decode(cls, endpoint: pb.Endpoint.ValueType, body: bytes) -> Request:
        try:
            return cls(endpoint, msgspec.json.decode(body, type=dict[str, msgspec.Raw]))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadRequest(f"the body is not a JSON object: {error}") from None

    @property
    def chat(self) -> bool:
        return self.endpoint == pb.ENDPOINT_CHAT

    @property
    def takes_any_slot(self) -> bool:
        return self.endpoint in (pb.ENDPOINT_EMBEDDINGS, pb.ENDPOINT_NATIVE_EMBEDDINGS, pb.ENDPOINT_RERANK)

    @property
    def literal(self) -> bool:
        """Whether it is a chat whose messages must not make special tokens."""
        return self.chat and bytes(self.fields.get("parse_special", b"")) == b"false"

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
    # Then a negative token stands for the first image or sound, and those after it only roughly for the rest.
    media: bool = False

    @property
    def text_tokens(self) -> int:
        return next((at for at, token in enumerate(self.tokens.ids()) if token < 0), len(self.tokens))


@dataclass(frozen=True)
class Usage:
    """The engine's own account of one step."""

    reused: int
    computed: int
    compute_seconds: float
    generated: int = 0
    generate_seconds: float = 0

    def after(self, earlier: Usage | None) -> Usage:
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
    # None if the state cannot be saved.
    layout: Layout | None
    # The tokens that the chat template adds to ask for a reply.
    header_tokens: int
    # Whether the engine survives a prompt that equals what a slot holds.
    survives_repeats: bool
    # Whether it keeps a checkpoint of its own where a request's last step begins, and whether a save includes that.
    sets_marks: bool
    saves_marks: bool
    # From a short fixed prompt: a first measurement of its speed, the size of its file, and a sketch of its rows.
    probe: Usage
    probe_bytes: int
    sketch: bytes
    # How far before a prompt's end it keeps a checkpoint that a save includes and the next turn extends; 0 if none.
    turn_mark: int = 0
    # Whether others use the engine too: any step may then empty idle slots, and reuse state that is not ours.
    shared: bool = False
    # Whether it moves idle slots to a cache of its own when a step starts, as llama-server does with unified KV.
    clears_idle: bool = False
    # Whether a request for another model can unload it.
    swappable: bool = False
    # Whether it saves to a folder that we cannot reach.
    snapshots: bool = False
    # For a shared or limited engine: what is kept of its state, and what would improve that.
    advice: str = ""
    # Whether it speaks the line protocol: it runs one step at a time, whatever its slots, and gives no probabilities.
    piped: bool = False
    # Whether it continues a slot whose text a prompt repeats, so that its counts are not positions in that prompt.
    matches_text: bool = False

    @property
    def storage(self) -> str:
        if not self.layout:
            return ""
        if self.snapshots:
            return "snapshots"
        return "rows" if self.layout.rewinds else "rows and checkpoints" if self.layout.full else "checkpoints"


def check_fits(prompt_tokens: int, context: int) -> None:
    """Raises llama-server's error for a prompt that is too long."""
    if prompt_tokens >= context:
        message = (
            f"request ({prompt_tokens} tokens) exceeds the available context size ({context} tokens), try increasing it"
        )
        error = {"code": 400, "message": message, "type": "exceed_context_size_error"}
        raise EngineRefusal(
            400, msgspec.json.encode({"error": {**error, "n_prompt_tokens": prompt_tokens, "n_ctx": context}})
        )


class Engine(Protocol):
    """One run of an engine. The caller has at most one step outstanding on a slot.

    A step returns or raises only when its slot is idle again, and only `generate` may be cancelled. Any step may raise
    EngineDown; `render`, `prefill` and `generate` raise ApiError for a request that the engine refuses.
    """

    @property
    def facts(self) -> EngineFacts: ...

    @property
    def places_requests(self) -> bool:
        """Whether a step reuses the best state that the engine has anywhere, not only what its slot holds."""

    @property
    def swaps_slots(self) -> bool:
        """Whether a step that keeps under half of its slot may be given another namespace's state instead."""

    @property
    def statistics(self) -> bytes:
        """A JSON object of the engine's own figures, as last heard, or nothing."""

    def namespace_of(self, request: Request) -> Name:
        """The engine's namespace, or another if the request changes how state is computed."""

    async def render(self, request: Request) -> Prompt:
        """The tokens that `generate` would run on. Uses no slot."""

    async def preamble(self, request: Request) -> Tokens:
        """The tokens of a conversation with the same system prompt and tools, and another first message."""

    def forget_prompts(self) -> None:
        """Drops whatever `render` has kept."""

    def check_fits(self, prompt_tokens: int) -> None:
        """Raises the error that `generate` would give for a prompt that is too long."""

    async def query(self, path: str, body: bytes) -> bytes:
        """Answers one of the questions of `Query` in worker.proto."""

    async def prefill(self, slot: int, tokens: Tokens, *, reuse: bool) -> Usage:
        """Leaves the slot holding exactly `tokens`. Without `reuse`, nothing that it held is used."""

    async def generate(self, slot: int, request: Request, emit: Emit, *, reuse: bool, earlier: Usage | None) -> Usage:
        """Emits the reply, in which the counts include the `earlier` steps, and returns this step's own.

        The slot then holds the prompt and all generated tokens but the last, unless `length` says otherwise.
        """

    def length(self, slot: int) -> int | None:
        """The number of tokens in an idle slot, if the engine keeps count."""

    async def save(self, slot: int, file: Path) -> float:
        """Writes the slot's state over `file`, in the slot folder, and returns the seconds that it took."""

    async def restore(self, slot: int, file: Path) -> float:
        """The reverse of `save`. After StateRefused the slot is empty."""

    async def holds_more(self, wanted: Tokens, restorable: int) -> bool:
        """Whether other clients have left more than `restorable` tokens of the prompt, which a step would reuse."""

    async def erase(self, slot: int) -> None:
        """Empties the slot."""

    async def lost_slots(self, *, wake: bool) -> set[int]:
        """The slots that no longer hold what their last step left. Only with `wake` may asking load the model."""

    def keep_apart(self) -> None:
        """From now on a step reuses only what its own slot holds."""

    async def failed(self) -> str:
        """Returns, with the reason, once this run is over: the engine has died, hangs or was unloaded."""
