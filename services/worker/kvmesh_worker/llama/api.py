"""llama-server's HTTP API."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import httpx
import msgspec

from kvmesh.errors import ApiError, EngineRefusal
from kvmesh.prefix import Tokens
from kvmesh.tasks import uninterrupted
from kvmesh_worker.engine import EngineDown, StateRefused, Usage
from kvmesh_worker.llama import replies
from kvmesh_worker.llama.transport import Transport

# By then the engine has tokenized a request and given it to its slot.
_ADMISSION_SECONDS = 0.5
_JSON = {"content-type": "application/json"}
# b9222 closes a connection after a stream without saying so, which would break the next request on it.
_LAST_JSON = {**_JSON, "connection": "close"}


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise EngineDown(f"the engine does not answer ({type(error).__name__})") from error


class Api:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._closed = False

    @classmethod
    def at_socket(cls, socket: Path) -> Api:
        return cls(Transport(socket))

    async def close(self) -> None:
        self._closed = True
        await self._transport.aclose()

    @staticmethod
    def _build(url: str, body: Mapping[str, object] | None) -> httpx.Request:
        if body is None:
            return httpx.Request("GET", url)
        headers = _LAST_JSON if msgspec.json.encode(body.get("stream")) == b"true" else _JSON
        return httpx.Request("POST", url, content=msgspec.json.encode(body), headers=headers)

    def _request(self, path: str, body: Mapping[str, object] | None) -> httpx.Request:
        return self._build(f"http://localhost{path}", body)

    def _aim(self, slot: int) -> replies.Json:
        """The fields that make a request run in that slot."""
        return {"id_slot": slot}

    async def _still_running(self, slot: int) -> bool:
        return bool(msgspec.json.decode(await self.read("/slots"))[slot]["is_processing"])

    async def _send(self, path: str, body: Mapping[str, object] | None) -> httpx.Response:
        # The next engine listens at the same place, and must not get this one's requests.
        if self._closed:
            raise EngineDown("the engine has been stopped")
        response = await self._transport.handle_async_request(self._request(path, body))
        if response.status_code != 200:
            replies.decode(await response.aread())
            raise EngineRefusal(response.status_code, response.content)
        return response

    async def read(self, path: str, body: Mapping[str, object] | None = None) -> bytes:
        with _reaching():
            return await (await self._send(path, body)).aread()

    async def call(self, path: str, body: Mapping[str, object] | None = None) -> replies.Json:
        return replies.decode(await self.read(path, body))

    @asynccontextmanager
    async def occupy(self, slot: int, path: str, body: Mapping[str, object]) -> AsyncIterator[httpx.Response]:
        """Runs a request in a slot. However the block is left, the slot is idle afterwards."""
        admitted = asyncio.get_running_loop().time() + _ADMISSION_SECONDS
        sending = asyncio.create_task(self._send(path, {**body, **self._aim(slot)}))
        try:
            with _reaching():
                yield await asyncio.shield(sending)
        except BaseException:
            await uninterrupted(self._abandon(slot, sending, admitted))
            raise

    async def _abandon(self, slot: int, sending: asyncio.Task[httpx.Response], admitted: float) -> None:
        # A slot that has not got the request yet would look idle.
        await asyncio.wait([sending], timeout=max(0, admitted - asyncio.get_running_loop().time()))
        sending.cancel()
        (response,) = await asyncio.gather(sending, return_exceptions=True)
        if isinstance(response, httpx.Response):
            await response.aclose()
        pause = 0.01
        with suppress(EngineDown, ApiError):
            while await self._still_running(slot):
                await asyncio.sleep(pause)
                # b9222 notices a closed connection only after a second without any reply, ours included.
                pause = min(2 * pause, 1.25)

    async def apply_template(self, body: Mapping[str, object]) -> str:
        return str((await self.call("/apply-template", body))["prompt"])

    async def tokenize(self, content: object) -> Tokens:
        body = {"content": content, "add_special": True, "parse_special": True}
        return Tokens.of((await self.call("/tokenize", body))["tokens"])

    async def render(self, chat: Mapping[str, object]) -> Tokens:
        return await self.tokenize(await self.apply_template(chat))

    async def tokenize_each(self, texts: list[str]) -> list[list[int]]:
        """Only the first text begins a prompt."""
        # Numbers among the texts come back as they are, so one that is no token shows where each text ends.
        ids = (await self.tokenize([item for text in texts for item in (text, -1)])).ids()
        ends = [at for at, token in enumerate(ids) if token < 0]
        return [ids[start + 1 : end] for start, end in pairwise([-1, *ends])]

    async def prefill(self, slot: int, tokens: Tokens, *, reuse: bool) -> Usage:
        # Even n_predict 0 samples a token, which is not added to the slot.
        body = {"prompt": tokens.ids(), "n_predict": 1, "cache_prompt": reuse, "response_fields": ["timings"]}
        return replies.usage_of(await self.call("/completion", {**body, "temperature": 0, **self._aim(slot)}))

    async def slot_action(self, slot: int, action: str, file: Path | None = None) -> replies.Json:
        try:
            return await self.call(f"/slots/{slot}?action={action}", {"filename": file and file.name})
        except ApiError as error:
            raise StateRefused(f"{action} failed: {error.body().decode(errors='replace')}") from error

    async def save(self, slot: int, file: Path) -> float:
        reply = await self.slot_action(slot, "save", file)
        # b9222 answers 200 to a failed save, so check the size.
        if not 0 < reply["n_written"] == file.stat().st_size:
            raise StateRefused("the engine wrote an incomplete file")
        return float(reply["timings"]["save_ms"]) / 1000
