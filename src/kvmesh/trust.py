"""What lets services believe each other: a shared token, and optionally TLS."""

import ipaddress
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


def read_secret(path: Path) -> str:
    secret = path.read_text(encoding="utf-8-sig").strip()
    if not secret:
        raise SetupError(f"{path} is empty")
    return secret


def ensure_secret(path: Path, length: int = 24) -> str:
    """Reads the secret at `path`, first writing a random one there, for its owner only, if there is none."""
    if not path.exists() or not path.stat().st_size:
        path.touch(mode=0o600)
        path.write_text(secrets.token_hex(length) + "\n")
    return read_secret(path)
