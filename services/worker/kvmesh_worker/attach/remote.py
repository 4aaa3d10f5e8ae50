"""The way to one model of a llama-server: directly, through its router mode, or through llama-swap."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from urllib.parse import quote

import httpx
import msgspec

from kvmesh.errors import ApiError, EngineRefusal, SetupError
from kvmesh_worker.engine import EngineDown
from kvmesh_worker.llama.api import Api
from kvmesh_worker.llama.replies import Json
from kvmesh_worker.llama.transport import Transport

# These routes are answered beside any computing, so a server that takes longer hangs.
_GLANCE_SECONDS = 10
TAG_FIELD = "mirostat_eta"


class Front(StrEnum):
    DIRECT = "llama-server"
    ROUTER = "llama-server in router mode"
    SWAP = "llama-swap"


@dataclass(frozen=True)
class Target:
    url: str
    front: Front = Front.DIRECT
    # The model's name at a front that has several.
    model: str = ""
    alias: str = ""
    slot_dir: Path | None = None
    # The most slots to use.
    slots: int | None = None
    # The longest that the server may stay silent in a request.
    timeout: float = 600
    key: str = field(default="", repr=False)


def tag_of(slot: Json) -> float | None:
    """The tag of the last request that ran in one of `/slots`."""
    return slot.get("params", {}).get(TAG_FIELD)  # type: ignore[no-any-return]


class RemoteApi(Api):
    def __init__(self, transport: Transport, target: Target, *, loads: bool = False) -> None:
        """Only with `loads` does a call make a router load the model."""
        super().__init__(transport)
        self.target = target
        self._loads = loads
        # For each of the worker's slots, the fields that place and tag its current step.
        self.aims: dict[int, Json] = {}

    def _request(self, path: str, body: Mapping[str, object] | None) -> httpx.Request:
        target = self.target
        if target.front == Front.SWAP:
            path = f"/upstream/{quote(target.model)}{path}"
        elif target.front == Front.ROUTER:
            path += f"{'&' if '?' in path else '?'}model={quote(target.model, safe='')}"
            path += "" if self._loads else "&autoload=false"
            body = None if body is None else {**body, "model": target.model}
        request = self._build(target.url + path, body)
        request.extensions["timeout"] = httpx.Timeout(target.timeout, connect=_GLANCE_SECONDS).as_dict()
        if target.key:
            request.headers["authorization"] = f"Bearer {target.key}"
        return request

    async def _send(self, path: str, body: Mapping[str, object] | None) -> httpx.Response:
        try:
            return await super()._send(path, body)
        except EngineRefusal as error:
            if error.status == 503 or error.message == "model is not loaded":
                raise NotLoaded("the model is not loaded") from error
            raise

    def _aim(self, slot: int) -> Json:
        # A request may not have the server shift KV, whatever its --cache-reuse says.
        return {"id_slot": slot, "n_cache_reuse": 0, **self.aims.get(slot, {})}

    async def _still_running(self, slot: int) -> bool:
        tag = self._aim(slot).get(TAG_FIELD)
        return any(each["is_processing"] and tag_of(each) == tag for each in await self.listing("/slots"))

    async def listing(self, path: str) -> list[Json]:
        return msgspec.json.decode(await self.read(path), type=list[Json])

    def front_door(self) -> RemoteApi:
        return RemoteApi(self._transport, Target(self.target.url, key=self.target.key))

    async def glance(self, path: str) -> Json:
        try:
            async with asyncio.timeout(_GLANCE_SECONDS):
                return await self.call(path)
        except TimeoutError:
            raise EngineDown(f"the server has not answered for {_GLANCE_SECONDS} s") from None

    async def awake(self) -> bool:
        """Neither loads nor wakes the model, and does not count as a use that would keep it loaded."""
        if self.target.front == Front.SWAP:
            running = (await self.front_door().glance("/running"))["running"]
            return any((each["model"], each["state"]) == (self.target.model, "ready") for each in running)
        return await self.props() is not None

    async def props(self) -> Json | None:
        """None unless the model is loaded and awake."""
        if self.target.front == Front.SWAP and not await self.awake():
            return None
        try:
            props = await self.glance("/props")
        except NotLoaded:
            if self.target.front == Front.DIRECT:
                raise
            return None
        return None if props.get("is_sleeping") else props

    async def wake(self) -> None:
        await RemoteApi(self._transport, self.target, loads=True).tokenize("")


class NotLoaded(EngineDown):
    pass


async def discover(url: str, key: str) -> tuple[Front, list[str]]:
    """What answers at the URL, and the names of its models. Loads and wakes nothing."""
    async with Transport() as transport:
        while True:
            try:
                return await _discover(RemoteApi(transport, Target(url, key=key)))
            except NotLoaded:
                await asyncio.sleep(0.2)
            except EngineDown as error:
                raise SetupError(f"cannot attach to {url}: {error}; start llama-server there first") from None
            except (ApiError, KeyError, TypeError) as error:
                if isinstance(error, ApiError) and error.status == 401:
                    raise SetupError(f"{url} wants an API key: put it in LLAMA_API_KEY") from None
                raise SetupError(f"cannot attach to {url}: it is neither llama-server nor llama-swap") from None


async def _discover(api: RemoteApi) -> tuple[Front, list[str]]:
    front = None
    with suppress(ApiError):
        front = Front.SWAP if "running" in await api.glance("/running") else None
    if not front and (props := await api.glance("/props")).get("role") != "router":
        return Front.DIRECT, [props.get("model_alias") or Path(props["model_path"]).name]
    return front or Front.ROUTER, [model["id"] for model in (await api.glance("/v1/models"))["data"]]
