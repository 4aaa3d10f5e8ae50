"""A running llama-server as an Engine."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from kvmesh.child import Child
from kvmesh.errors import ApiError, BadGateway, BadRequest
from kvmesh.prefix import Name, Tokens, digest
from kvmesh.tasks import race
from kvmesh_worker.engine import Emit, EngineDown, EngineFacts, Prompt, Request, StateRefused, Usage
from kvmesh_worker.llama import replies
from kvmesh_worker.llama.api import Api

# These would let a client pick or overwrite slots, or shift KV.
_DROPPED_FIELDS = {"id_slot", "n", "n_cmpl", "n_cache_reuse", "cache_prompt"}
# A stream leaves out parts of what these ask for.
_UNSTREAMABLE_FIELDS = ("logprobs", "n_probs", "verbose")
_LIVENESS_SECONDS = 2
_HANG_SECONDS = 10


@dataclass(frozen=True)
class LlamaServer:
    facts: EngineFacts
    api: Api
    process: Child
    media_marker: str
    # b9222 and older do not stop an abandoned request that is not streamed while any other one is running.
    cancels_only_streams: bool

    def namespace_of(self, request: Request) -> Name:
        if request.flag("lora"):
            return digest(self.facts.namespace, b"lora", bytes(request.fields["lora"]))
        return self.facts.namespace

    async def render(self, request: Request) -> Prompt:
        if request.chat:
            content = (await self.api.call("/apply-template", request.fields))["prompt"]
        else:
            content = msgspec.json.decode(request.fields.get("prompt", b'""'))
        if isinstance(content, dict):
            return Prompt(Tokens(), media=True)
        if not (isinstance(content, list) and all(type(item) is int for item in content)):
            body = {"content": content, "add_special": True, "parse_special": True}
            ids = (await self.api.call("/tokenize", body))["tokens"]
            return Prompt(Tokens.of(ids), media=isinstance(content, str) and self.media_marker in content)
        if content and not 0 <= min(content) <= max(content) < 1 << 31:
            raise BadRequest("`prompt` has a token id that is out of range", param="prompt")
        return Prompt(Tokens.of(content))

    async def prefill(self, slot: int, tokens: Tokens, *, reuse: bool) -> Usage:
        return await self.api.prefill(slot, tokens, reuse=reuse)

    async def generate(self, slot: int, request: Request, emit: Emit, *, reuse: bool, earlier: Usage | None) -> Usage:
        body: dict[str, object] = {name: value for name, value in request.fields.items() if name not in _DROPPED_FIELDS}
        body["cache_prompt"] = reuse
        path = "/v1/chat/completions" if request.chat else "/v1/completions"
        if request.flag("stream"):
            return await self._stream(slot, path, body, emit, earlier)
        if self.cancels_only_streams and not any(map(request.flag, _UNSTREAMABLE_FIELDS)):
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

    async def save(self, slot: int, file: Path) -> float:
        return await self.api.save(slot, file)

    async def restore(self, slot: int, file: Path) -> float:
        try:
            return float((await self.api.slot_action(slot, "restore", file))["timings"]["restore_ms"]) / 1000
        except StateRefused:
            # b9222 may leave cells allocated.
            await self.api.slot_action(slot, "erase")
            raise

    async def failed(self) -> str:
        await race(self.process.wait(), self._hung())
        if self.process.running:
            return f"it has not answered or computed for {_HANG_SECONDS} s"
        return f"it exited with status {await self.process.wait()}:\n{self.process.last_output()}"

    async def _hung(self) -> None:
        """A long batch keeps the engine from answering, so only one that is also not computing counts as hung."""
        while True:
            before = self._cpu_seconds()
            await asyncio.sleep(_LIVENESS_SECONDS)
            try:
                async with asyncio.timeout(_HANG_SECONDS - _LIVENESS_SECONDS):
                    if self._cpu_seconds() - before < 0.05:
                        with suppress(ApiError):
                            await self.api.read("/slots")
            except EngineDown:
                continue
            except TimeoutError:
                if self._cpu_seconds() - before < 0.05:
                    return

    def _cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            engine = psutil.Process(self.process.pid)
            # The program that we started may be a script around the real one.
            return sum(sum(each.cpu_times()[:2]) for each in (engine, *engine.children(recursive=True)))
        return 0


def _counted(data: bytes, earlier: Usage | None) -> tuple[bytes, Usage]:
    reply = replies.decode(data)
    usage = replies.usage_of(reply)
    return replies.recount(reply, usage.after(earlier)) if earlier else data, usage
