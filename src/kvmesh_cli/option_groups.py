"""Options that several commands take together. A parameter whose type is a Group stands for all of its fields."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from kvmesh.trust import Trust
from kvmesh_cli import options as o
from kvmesh_cli.options import option


class Group:
    pass


class EngineKind(StrEnum):
    LLAMA_SERVER = "llama-server"
    SUBPROCESS = "subprocess"


def _device(name: str, help: str, default: str) -> Any:
    return option(f"{name}-device", f"For `kvmesh engine`: {help}", metavar="DEVICE", show_default=default)


@dataclass(frozen=True)
class Engines(Group):
    """What computes the tokens."""

    engine_flags: o.EngineFlags = None
    model: o.Model = None
    alias: o.Alias = None
    slots: o.Slots = None
    ctx: o.Context = None
    threads: o.Threads = None
    llama_server: o.LlamaServer = None
    attach: o.Attach = None
    slot_dir: o.SlotDir = None
    request_timeout: o.RequestTimeout = None
    engine: Annotated[
        EngineKind | None, option("engine", "The kind of engine.", case_sensitive=False, show_default="llama-server")
    ] = None
    engine_command: Annotated[
        str | None,
        option(
            "engine-command",
            "A subprocess engine's command line.",
            parser=o.parse_command,
            metavar="CMD",
            show_default="kvmesh engine",
        ),
    ] = None
    tokenizer: Annotated[
        str | None,
        option(
            "tokenizer", "Its tokenizer.json, folder or OWNER/NAME.", metavar="NAME_OR_PATH", show_default="--model"
        ),
    ] = None
    memory_budget: Annotated[
        int | None,
        option(
            "memory-budget",
            "For `kvmesh engine`: memory for each engine's weights.",
            parser=o.parse_size,
            metavar="SIZE",
            show_default="what fits",
        ),
    ] = None
    weights_device: Annotated[str | None, _device("weights", "holds weights and KV.", "disk")] = None
    compute_device: Annotated[str | None, _device("compute", "runs the kernels.", "cpu")] = None
    fallback_device: Annotated[str | None, _device("fallback", "takes over after device errors.", "cpu")] = None

    @property
    def subprocess(self) -> bool:
        return self.engine == EngineKind.SUBPROCESS or (not self.engine and self.engine_command is not None)

    def given(self, *names: str) -> dict[str, object]:
        """Those of the options that have a value, by their flags."""
        return {f"--{name.replace('_', '-')}": value for name in names if (value := getattr(self, name)) is not None}


@dataclass(frozen=True)
class Access(Group):
    """Who may call the router."""

    api_key: o.ApiKeys = None
    keys_file: o.KeysFile = None
    admin_key: o.AdminKey = None
    allow_keyless: o.AllowKeyless = False
    allowed_host: o.AllowedHosts = None
    cors_origin: o.CorsOrigins = None


@dataclass(frozen=True)
class Credentials(Group):
    """How a service shows the others that it belongs to the fleet."""

    token: o.Token = None
    token_file: o.TokenFile = None
    tls_cert: o.TlsCert = None
    tls_key: o.TlsKey = None

    def trust(self, tls_ca: Path | None = None) -> Trust:
        return o.trust(self.token, self.token_file, self.tls_cert, self.tls_key, tls_ca)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer needs it, with a parameter for each option."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(kind := parameter.annotation, type) and issubclass(kind, Group):
            groups[name] = kind
        members = inspect.signature(kind).parameters.values() if name in groups else [parameter]
        flat += (member.replace(kind=parameter.KEYWORD_ONLY) for member in members)

    @functools.wraps(command)
    def gathering(**given: Any) -> None:
        built = {name: kind(*(given.pop(each.name) for each in fields(kind))) for name, kind in groups.items()}
        command(**given, **built)

    gathering.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gathering
