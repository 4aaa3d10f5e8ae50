"""A running llama-server as an Engine."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import msgspec

from kvmesh.child import Child
from kvmesh.errors import ApiError, BadGateway, BadRequest
from kvmesh.prefix import Name, Tokens, digest, scoped
from kvmesh.tasks import race, uninterrupted
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker.engine import Emit, EngineDown, EngineFacts, Prompt, Request, StateRefused, Usage, check_fits
from kvmesh_worker.llama import replies
from kvmesh_worker.llama.api import Api
from kvmesh_worker.llama.passages import Passages
from kvmesh_worker.llama.probe import has_room
from kvmesh_worker.llama.vocabulary import Vocabulary

# These would let a client pick or overwrite slots, or shift KV.
_DROPPED_FIELDS = {"id_slot", "n", "n_cmpl", "n_cache_reuse", "cache_prompt"}
# A stream leaves out parts of what these ask for.
_UNSTREAMABLE_FIELDS = ("logprobs", "n_probs", "verbose")
_PATHS = {
    pb.ENDPOINT_CHAT: "/v1/chat/completions",
    pb.ENDPOINT_COMPLETION: "/v1/completions",
    pb.ENDPOINT_NATIVE_COMPLETION: "/completion",
    pb.ENDPOINT_INFILL: "/infill",
    pb.ENDPOINT_EMBEDDINGS: "/v1/embeddings",
    pb.ENDPOINT_NATIVE_EMBEDDINGS: "/embeddings",
    pb.ENDPOINT_RERANK: "/v1/rerank",
}
_LIVENESS_SECONDS = 2
_HANG_SECONDS = 10


@dataclass(frozen=True)
class LlamaServer:
    facts: EngineFacts
    api: Api
    media_marker: str
    # b9222 and older do not stop an abandoned request that is not streamed while any other one is running.
    cancels_only_streams: bool
    # If the engine has adapters: the slots whose last request ran with the default ones.
    default_adapters: set[int] | None = None
    _vocabulary: Vocabulary = field(default_factory=Vocabulary, init=False)
    _passages: Passages = field(default_factory=Passages, init=False)

    @property
    def statistics(self) -> bytes:
        return b""

    def namespace_of(self, request: Request) -> Name:
        if request.flag("lora"):
            return scoped(self.facts.namespace, b"lora", bytes(request.fields["lora"]))
        return self.facts.namespace

    async def render(self, request: Request) -> Prompt:
        if request.takes_any_slot:
            raise BadRequest("this request has no single prompt")
        if request.literal:
            specials = await self._vocabulary.specials(self.api)
            return Prompt(await specials.render(request, self._apply_to_text, self.api.tokenize_each))
        if request.chat:
            content = await self.api.apply_template(request.fields)
        else:
            content = msgspec.json.decode(request.fields.get("prompt", b'""'))
        if request.endpoint == pb.ENDPOINT_INFILL or isinstance(content, dict):
            return Prompt(Tokens.of([-1, -1]), media=True)
        if isinstance(content, list) and all(type(item) is int for item in content):
            if content and not 0 <= min(content) <= max(content) < 1 << 31:
                raise BadRequest("`prompt` has a token id that is out of range", param="prompt")
            return Prompt(Tokens.of(content))
        if not isinstance(content, str):
            return Prompt(await self.api.tokenize(content))
        if not (request.chat and self.media_marker in content):
            return Prompt(await self._passages.tokenize(self.api, content, request.scope))
        # The engine tokenizes the text around each image separately.
        before, _, after = content.replace(self.media_marker, "\0").partition("\0")
        parts = await self.api.tokenize(before), _first_medium(request), await self.api.tokenize(after)
        return Prompt(sum(parts, Tokens()), media=True)

    async def _apply_to_text(self, body: Mapping[str, object]) -> str:
        if self.media_marker in (text := await self.api.apply_template(body)):
            raise BadRequest("`parse_special` cannot be false in a chat with images or sound", param="parse_special")
        return text

    async def preamble(self, request: Request) -> Tokens:
        messages = msgspec.json.decode(request.fields["messages"], type=list[replies.Json]) if request.chat else []
        opening = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
        if opening or request.flag("tools"):
            with suppress(ApiError):
                body = {**request.fields, "messages": [*opening, {"role": "user", "content": "\N{SNOWMAN}"}]}
                return await self._passages.tokenize(self.api, await self.api.apply_template(body), request.scope)
        return Tokens()

    def forget_prompts(self) -> None:
        self._passages.forget()

    def check_fits(self, prompt_tokens: int) -> None:
        check_fits(prompt_tokens, self.facts.context)

    async def query(self, path: str, body: bytes) -> bytes:
        return await self.api.read(path, None if path == "/props" else Request.decode(pb.ENDPOINT_CHAT, body).fields)

    def _note_adapters(self, slot: int, *, default: bool) -> None:
        if self.default_adapters is not None:
            (self.default_adapters.add if default else self.default_adapters.discard)(slot)

    async def prefill(self, slot: int, tokens: Tokens, *, reuse: bool) -> Usage:
        usage = await self.api.prefill(slot, tokens, reuse=reuse)
        self._note_adapters(slot, default=True)
        return usage

    async def generate(self, slot: int, request: Request, emit: Emit, *, reuse: bool, earlier: Usage | None) -> Usage:
        if request.literal:
            # The engine would render it again, in its own way.
            raise BadRequest("llama-server cannot complete a chat with `parse_special` false", param="parse_special")
        body: dict[str, object] = {name: value for name, value in request.fields.items() if name not in _DROPPED_FIELDS}
        body["cache_prompt"], path = reuse, _PATHS[request.endpoint]
        self._note_adapters(slot, default=not request.flag("lora"))
        if request.takes_any_slot:
            await emit(await uninterrupted(self.api.read(path, body)))
            return Usage(0, 0, 0)
        if isinstance(chosen := msgspec.json.decode(request.fields.get("response_fields", b"null")), list) and chosen:
            body["response_fields"] = [*chosen, "timings", "stop"]
        if request.flag("stream"):
            return await self._stream(slot, path, body, emit, earlier)
        if self.cancels_only_streams and path.startswith("/v1/") and not any(map(request.flag, _UNSTREAMABLE_FIELDS)):
            body.update(stream=True, stream_options={"include_usage": True})
            async with self.api.occupy(slot, path, body) as response:
                chunks = [replies.decode(event) async for event in replies.events(response.aiter_raw())]
            data = msgspec.json.encode(replies.join_stream(chunks, chat=request.chat))
        else:
            async with self.api.occupy(slot, path, body) as response:
                data = await response.aread()
        data, usage = _counted(data, earlier)
        await emit(data)
        return usage

    async def _stream(self, slot: int, path: str, body: dict[str, object], emit: Emit, earlier: Usage | None) -> Usage:
        usage = None
        async with self.api.occupy(slot, path, body) as response:
            if not response.headers.get("content-type", "").startswith("text/event-stream"):
                raise BadGateway("the engine's reply is not an event stream")
            async for event in replies.events(response.aiter_raw()):
                # Inside a JSON string the quotes would be escaped, so this is the key.
                if b'"timings":{' in event:
                    event, usage = _counted(event, earlier)
                await emit(b"data: " + event + b"\n\n")
        return usage or replies.usage_of({})

    def length(self, slot: int) -> int | None:
        return None

    async def save(self, slot: int, file: Path) -> float:
        return await self.api.save(slot, file)

    async def restore(self, slot: int, file: Path) -> float:
        if self.default_adapters is not None and slot not in self.default_adapters:
            # The engine clears a slot whose last request had other adapters, or none, even after a restore.
            await self.prefill(slot, await self.api.tokenize("Hello"), reuse=False)
        try:
            return float((await self.api.slot_action(slot, "restore", file))["timings"]["restore_ms"]) / 1000
        except StateRefused:
            # b9222 may leave cells allocated.
            await self.api.slot_action(slot, "erase")
            raise

    async def erase(self, slot: int) -> None:
        try:
            await self.api.slot_action(slot, "erase")
        except StateRefused:
            # b9222 refuses every slot action while a projector is loaded.
            await self.api.prefill(slot, (await self.api.tokenize("Hello"))[:1], reuse=False)


@dataclass(frozen=True, kw_only=True)
class PrivateServer(LlamaServer):
    """One that we started, and that nobody else can reach."""

    process: Child
    # Where its start-up probe could not be saved for lack of space.
    full_folder: Path | None = None
    places_requests: bool = False

    async def lost_slots(self, *, wake: bool) -> set[int]:
        return set()

    @property
    def swaps_slots(self) -> bool:
        return False

    async def holds_more(self, wanted: Tokens, restorable: int) -> bool:
        return False

    def keep_apart(self) -> None:
        """Every request is pinned to its slot already."""

    async def failed(self) -> str:
        folder = self.full_folder
        await race(self.process.wait(), self._hung(), *([self._room_again(folder)] if folder else []))
        if self.process.running and folder and has_room(folder):
            return "there is room for slot files now, so it can use the chunk store"
        if self.process.running:
            return f"it has not answered or computed for {_HANG_SECONDS} s"
        return f"it exited with status {await self.process.wait()}:\n{self.process.last_output()}"

    async def _room_again(self, folder: Path) -> None:
        """Waits for an idle moment too. The state's layout and namespace are learnt only at a start."""
        while True:
            await asyncio.sleep(_LIVENESS_SECONDS)
            with suppress(EngineDown, ApiError, OSError):
                if has_room(folder) and b'"is_processing":true' not in await self.api.read("/slots"):
                    return

    async def _hung(self) -> None:
        """A long batch keeps the engine from answering, so only one that is also not computing counts as hung."""
        while True:
            before = self.process.cpu_seconds()
            await asyncio.sleep(_LIVENESS_SECONDS)
            try:
                async with asyncio.timeout(_HANG_SECONDS - _LIVENESS_SECONDS):
                    if self.process.cpu_seconds() - before < 0.05:
                        with suppress(ApiError):
                            await self.api.read("/slots")
            except EngineDown:
                continue
            except TimeoutError:
                if self.process.cpu_seconds() - before < 0.05:
                    return


def _first_medium(request: Request) -> Tokens:
    """A token that is no real one, and that tells conversations about different images apart."""
    contents = (message.get("content") for message in msgspec.json.decode(request.fields["messages"]))
    parts = (part for content in contents if isinstance(content, list) for part in content if part["type"] != "text")
    return Tokens.of([-2 - int.from_bytes(digest(msgspec.json.encode(next(parts, None)))[:3])])


def _counted(data: bytes, earlier: Usage | None) -> tuple[bytes, Usage]:
    reply = replies.decode(data)
    usage = replies.usage_of(reply)
    return replies.recount(reply, usage.after(earlier)) if earlier else data, usage
