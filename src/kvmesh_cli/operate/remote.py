"""The way to a router's admin routes."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvmesh.errors import SetupError
from kvmesh_cli.options import HTTP_PORT, LOOPBACK
from kvmesh_cli.urls import base_url


@dataclass(frozen=True)
class Router:
    address: str | None
    port: int | None
    admin_key: str | None = field(repr=False)
    tls_ca: Path | None

    @property
    def url(self) -> str:
        return base_url(self.address or f"{LOOPBACK}:{self.port or HTTP_PORT}")

    def call(self, path: str, body: object = None) -> Any:
        import httpx

        key = (self.admin_key or "").strip()
        try:
            response = httpx.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else None,
                # Verifying a large store takes as long as reading it.
                timeout=httpx.Timeout(None, connect=10),
                verify=self.url.startswith("https:") and ssl.create_default_context(cafile=self.tls_ca),
                trust_env=False,
            )
        except (httpx.LocalProtocolError, UnicodeEncodeError):
            raise SetupError("--admin-key must be one word of printable ASCII") from None
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise SetupError(f"no kvmesh answers at {self.url} ({error}): start it, or give --url") from None
        if response.status_code in (401, 403):
            raise SetupError(f"{self.url} needs its admin key: give --admin-key, the one that it was started with")
        try:
            answer = response.json()
            if not response.is_success:
                raise SetupError(answer["error"]["message"])
        except (ValueError, KeyError, TypeError):
            raise SetupError(f"{self.url} is not a kvmesh router: it answered {response.status_code}") from None
        return answer
