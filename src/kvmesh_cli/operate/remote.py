"""The way to a router's admin routes."""

import ssl
from dataclasses import dataclass, field
from typing import Annotated, Any

from kvmesh.errors import SetupError
from kvmesh_cli import options as o
from kvmesh_cli.option_groups import Group
from kvmesh_cli.urls import base_url


@dataclass(frozen=True)
class Router(Group):
    url: Annotated[
        str | None, o.option("url", "A router's address.", metavar="URL", show_default="this machine's --port")
    ] = None
    port: Annotated[int | None, o.port_option("port", "The router's HTTP port.", show_default=str(o.HTTP_PORT))] = None
    admin_key: o.AdminKey = field(default=None, repr=False)
    tls_ca: o.TlsCa = None

    def call(self, path: str, body: object = None) -> Any:
        import httpx

        url = base_url(self.url or f"{o.LOOPBACK}:{self.port or o.HTTP_PORT}")
        key = (self.admin_key or "").strip()
        try:
            response = httpx.request(
                "GET" if body is None else "POST",
                url + path,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else None,
                # Verifying a large store takes as long as reading it.
                timeout=httpx.Timeout(None, connect=10),
                verify=url.startswith("https:") and ssl.create_default_context(cafile=self.tls_ca),
                trust_env=False,
            )
        except httpx.LocalProtocolError, UnicodeEncodeError:
            raise SetupError("--admin-key must be one word of printable ASCII") from None
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise SetupError(f"no kvmesh answers at {url} ({error}): start it, or give --url") from None
        if response.status_code in (401, 403):
            raise SetupError(f"{url} needs its admin key: give --admin-key, the one that it was started with")
        try:
            answer = response.json()
            if not response.is_success:
                raise SetupError(answer["error"]["message"])
        except ValueError, KeyError, TypeError:
            raise SetupError(f"{url} is not a kvmesh router: it answered {response.status_code}") from None
        return answer
