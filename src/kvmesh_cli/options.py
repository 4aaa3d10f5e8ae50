"""The options that commands share, and how their values are read. Each is also KVMESH_<NAME> in the environment."""

import os
import re
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from kvmesh.errors import SetupError
from kvmesh.sizes import read_size
from kvmesh.trust import Trust, read_secret


def option(name: str, help: str, **settings: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"KVMESH_{name.upper().replace('-', '_')}", help=help, **settings)


def parse_size(text: str) -> int:
    try:
        return read_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def parse_path(text: str) -> Path:
    # Path.expanduser raises for a user who does not exist, where "no such file" is the better message.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def parse_command(text: str) -> str:
    """A command line may be just a path with spaces, which only the user's shell has seen quoted."""
    program = os.path.expanduser(text.strip())  # noqa: PTH111 (Path would drop a leading "./")
    return shlex.quote(program) if os.path.isfile(program) else text  # noqa: PTH113 (it may be too long for a name)


def parse_address(text: str) -> str:
    found = re.fullmatch(r"(?:\w+://)?([^/\s]+:(\d{1,5}))/?", text.strip())
    if not found or not 0 < int(found[2]) < 65536:
        raise typer.BadParameter(f"{text!r} is not HOST:PORT")
    return found[1]


def parse_origin(text: str) -> str:
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s,*]+", origin):
        raise typer.BadParameter(f"{text!r} is not an origin such as http://localhost:3000, or *")
    return origin


def path_option(name: str, help: str, metavar: str = "FILE", **settings: Any) -> Any:
    return option(name, help, parser=parse_path, metavar=metavar, **settings)


def port_option(name: str, help: str, **settings: Any) -> Any:
    return option(name, help, min=1, max=65535, metavar="PORT", **settings)


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


Model = Annotated[
    str | None,
    option("model", "A GGUF file, a folder, or OWNER/NAME[:QUANT] on Hugging Face.", show_default="a demonstration"),
]
Alias = Annotated[str | None, option("alias", "The model's name in the API.", show_default="its own")]
Slots = Annotated[int | None, option("slots", "Requests that an engine runs at once.", min=1, show_default="what fits")]
Context = Annotated[int | None, option("ctx", "Tokens a slot.", min=1, show_default="what fits")]
Threads = Annotated[int | None, option("threads", "Threads an engine.", min=1, show_default="its share of the cores")]
LlamaServer = Annotated[str | None, option("llama-server", "The engine.", show_default="on PATH, or installed")]
Attach = Annotated[
    list[str] | None,
    option("attach", "Use this running llama-server or llama-swap; may be repeated for `up`.", metavar="URL"),
]
SlotDir = Annotated[Path | None, path_option("slot-dir", "The attached server's --slot-save-path.", "DIR")]
RequestTimeout = Annotated[
    float | None,
    option(
        "request-timeout", "Seconds that an attached server (600) or a subprocess engine may stay silent.", min=0.001
    ),
]
CacheSize = Annotated[
    int | None,
    option(
        "cache-size", "Disk for chunks.", parser=parse_size, metavar="SIZE", show_default="a quarter of what is free"
    ),
]
StagingSize = Annotated[
    int | None,
    option(
        "staging-size",
        "Memory for a worker's slot files; larger ones go to disk.",
        parser=parse_size,
        metavar="SIZE",
        show_default="a third of what the engine leaves",
    ),
]
EngineFlags = Annotated[
    list[str] | None,
    typer.Argument(metavar="-- ENGINE_FLAGS", help="Passed to the engine; also KVMESH_ENGINE_FLAGS."),
]
Host = Annotated[str, option("host", "The address to listen on.")]
HttpPort = Annotated[int, port_option("port", "The HTTP port.")]
GrpcPort = Annotated[int | None, port_option("grpc-port", "The router's gRPC port.", show_default="the next one")]
AllowedHosts = Annotated[
    list[str] | None,
    option("allowed-host", "A public DNS name that clients use for this server; may be repeated.", metavar="NAME"),
]
CorsOrigins = Annotated[
    list[str] | None,
    option(
        "cors-origin", "A web origin whose pages may call, or *; may be repeated.", parser=parse_origin, metavar="URL"
    ),
]
ApiKeys = Annotated[
    list[str] | None, option("api-key", "A client's key, which is its own tenant; may be repeated.", metavar="KEY")
]
KeysFile = Annotated[Path | None, path_option("keys-file", "Clients' keys, one a line, as KEY or KEY TENANT.")]
AdminKey = Annotated[str | None, option("admin-key", "The key for /admin and kvmesh.v1.Admin.", metavar="KEY")]
AllowKeyless = Annotated[bool, option("allow-keyless", "Listen beyond loopback although no key is set.")]
Indexer = Annotated[str, option("indexer", "The indexer's address.", parser=parse_address, metavar="HOST:PORT")]
QueueLimit = Annotated[int, option("queue-limit", "Requests that may wait at one worker.", min=0)]
QueueTimeout = Annotated[float, option("queue-timeout", "Seconds that a request may wait for a slot.", min=0)]
Grace = Annotated[float, option("grace", "Seconds for finishing requests and handing the cache over.", min=0)]
LogLevel = Annotated[Level, option("log-level", "The least that is logged.", case_sensitive=False)]
Token = Annotated[str | None, option("token", "The fleet's shared secret; better given in the environment.")]
TokenFile = Annotated[Path | None, path_option("token-file", "A file that holds the token.")]
TlsCert = Annotated[Path | None, path_option("tls-cert", "Serve TLS with this PEM certificate, and use TLS to call.")]
TlsKey = Annotated[Path | None, path_option("tls-key", "The certificate's private key.")]
TlsCa = Annotated[Path | None, path_option("tls-ca", "The authority that signed the other services' certificates.")]

# Set by `up`, which reports a service's failure itself, once.
FAILURE_FILE = "KVMESH_FAILURE_FILE"

LOOPBACK = "127.0.0.1"
HTTP_PORT = 8081
INDEXER_PORT = 50051
INDEXER = f"{LOOPBACK}:{INDEXER_PORT}"
QUEUE_LIMIT = 256
QUEUE_SECONDS = 300
GRACE_SECONDS = 60


def trust(token: str | None, file: Path | None, cert: Path | None, key: Path | None, ca: Path | None) -> Trust:
    return Trust((token or "").strip() or (read_secret(file) if file else ""), cert, key, ca)


def grpc_port(http_port: int, given: int | None) -> int:
    port = given or http_port + 1
    if port == http_port or port > 65535:
        raise SetupError(f"the router cannot use port {port} for gRPC: choose another --grpc-port")
    return port


def check_reachable(host: str, option: str) -> None:
    if host.strip("[]") in ("0.0.0.0", "::"):
        raise SetupError(f"other services cannot call {host}: give this machine's own address with {option}")


def engine_flags(given: list[str] | None) -> list[str]:
    try:
        words = given or shlex.split(os.environ.get("KVMESH_ENGINE_FLAGS", ""))
    except ValueError as error:
        raise SetupError(f"KVMESH_ENGINE_FLAGS cannot be read: {error}") from None
    if words and not words[0].startswith("-"):
        raise SetupError(f"unexpected argument {words[0]!r}: a model goes after --model, and engine flags after --")
    # No shell has read those from the environment.
    return words if given else [os.path.expanduser(word) if word.startswith("~/") else word for word in words]  # noqa: PTH111
