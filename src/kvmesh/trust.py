"""What lets services believe each other: a shared token, and optionally TLS."""

import ipaddress
import json
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from kvmesh.errors import SetupError


@dataclass(frozen=True)
class Trust:
    token: str = field(default="", repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SetupError("--tls-cert and --tls-key must be given together")
        if not (self.token.isascii() and self.token.isprintable()):
            raise SetupError("the token must be one line of printable ASCII")

    def check_listen(self, host: str) -> None:
        if not self.token and not is_loopback(host):
            raise SetupError(
                f"refusing to listen on {host} without a token, since chunks reveal prompts and change answers: "
                "give every service the same --token or --token-file"
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def read_text(path: Path, what: str) -> str:
    """Also as Windows saves it: with a byte-order mark, or as UTF-16."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 or UTF-16 text"
        raise SetupError(f"cannot read {what} {path}: {cause}") from None


def read_secret(path: Path) -> str:
    secret = read_text(path, "the secret in").strip()
    if not secret:
        raise SetupError(f"{path} is empty")
    return secret


def ensure_secret(path: Path, length: int = 24) -> str:
    """Reads the secret at `path`, first writing a random one there, for its owner only, if there is none."""
    if not path.exists() or not path.stat().st_size:
        path.touch(mode=0o600)
        path.write_text(secrets.token_hex(length) + "\n")
    return read_secret(path)
