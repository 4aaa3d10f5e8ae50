"""From `--attach`, or from a slot-cache proxy's environment, to the models that workers attach to."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import httpx
import msgspec

from kvmesh.errors import SetupError
from kvmesh.rpc import check_port
from kvmesh_cli.engine_setup import EngineOptions
from kvmesh_cli.urls import base_url
from kvmesh_worker.attach.remote import Front, Target, discover

_Count = Annotated[int, msgspec.Meta(gt=0)]


class Backend(msgspec.Struct):
    url: str
    n_slots: _Count | None = None


@dataclass(frozen=True)
class Attachment:
    backends: Sequence[Backend]
    slot_dir: Path | None
    # The one model to serve of a front that has several.
    model: str | None
    alias: str | None
    timeout: float
    # The HTTP port that the proxy's environment asks for.
    port: int | None = None
    from_environment: bool = False


def _variable[T](environment: Mapping[str, str], name: str, kind: object, default: T) -> T:
    if not (text := environment.get(name)):
        return default
    try:
        value: T = msgspec.json.decode(text, type=kind, strict=False)
    except msgspec.DecodeError as error:
        raise SetupError(f"{name}={text} cannot be read: {error}") from None
    return value


def attachment(
    urls: Sequence[str] | None,
    slot_dir: Path | None,
    timeout: float | None,
    engine: EngineOptions,
    environment: Mapping[str, str],
) -> Attachment | None:
    """None for a private engine. The proxy's variables count only if they name a server and no option names one."""
    backends = [Backend(url, engine.slots) for url in urls or ()]
    found = Attachment(backends, slot_dir, engine.model, engine.alias, timeout or Target.timeout)
    if not (urls or engine.model) and (environment.get("BACKENDS") or environment.get("LLAMA_URL")):
        slots = engine.slots or _variable(environment, "N_SLOTS", _Count, None)
        single = [Backend(environment.get("LLAMA_URL", ""), slots)]
        seconds = _variable(environment, "REQUEST_TIMEOUT", Annotated[float, msgspec.Meta(gt=0)], found.timeout)
        found = replace(
            found,
            backends=_variable(environment, "BACKENDS", Annotated[list[Backend], msgspec.Meta(min_length=1)], single),
            alias=engine.alias or environment.get("MODEL_ID") or None,
            timeout=timeout or seconds,
            from_environment=True,
            port=_variable(environment, "PORT", Annotated[int, msgspec.Meta(gt=0, lt=65536)], None),
        )
    if not found.backends:
        if slot_dir:
            raise SetupError("--slot-dir is the slot folder of the server given with --attach")
        return None
    if engine.flags or engine.context or engine.threads:
        raise SetupError("an attached server keeps its own settings: leave out --ctx, --threads and engine flags")
    if slot_dir and not slot_dir.is_dir():
        raise SetupError(f"--slot-dir {slot_dir} is not a folder")
    return found


def _base_url(text: str) -> str:
    url = base_url(text)
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.userinfo or parsed.query:
        raise SetupError("a server to attach to needs a URL such as http://127.0.0.1:8080, with no password or query")
    return url


def targets(wanted: Attachment) -> list[Target]:
    """One for each model of each server. Asks the servers, so call it before an event loop starts."""
    found, key = [], os.environ.get("LLAMA_API_KEY", "").partition(",")[0]
    urls = [_base_url(backend.url) for backend in wanted.backends]
    if len(set(urls)) < len(urls):
        raise SetupError("the same server is given twice")
    for url, backend in zip(urls, wanted.backends, strict=True):
        front, models = asyncio.run(discover(url, key))
        if wanted.model and front != Front.DIRECT:
            if wanted.model not in models:
                raise SetupError(f"{url} has no model named {wanted.model!r}; it has: {', '.join(models)}")
            models = [wanted.model]
        elif wanted.model:
            raise SetupError(f"{url} serves one model, {models[0]}: leave out --model")
        if not models:
            raise SetupError(f"{url} has no models")
        if wanted.alias and len(models) > 1:
            raise SetupError(f"{url} has several models, which cannot share a name: choose one with --model")
        shared = Target(url, front, "", wanted.alias or "", wanted.slot_dir, backend.n_slots, wanted.timeout, key)
        found += [replace(shared, model=model) for model in models]
    # The proxy's name for its model, unless that would mix different ones.
    if wanted.from_environment and not wanted.alias and len({target.model for target in found}) == 1:
        return [replace(target, alias="llama.cpp") for target in found]
    return found


def spare_port(host: str, preferred: int) -> int:
    """The port after ours is often that of a server that we attach to."""
    try:
        return check_port(host, preferred % 65536)
    except SetupError:
        return check_port(host, 0)
