"""Keeps web pages away from a server without keys: a browser will send any page's requests to localhost."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from kvmesh.errors import Forbidden

# A page can point its own DNS name at us, and is then of the same origin. It cannot own an address, a name without
# a dot, or one of these private endings.
_NOT_A_PUBLIC_NAME = re.compile(r"[\d.]+|\[.*\]|[^.]*|.*\.(localhost|local|internal|lan|home\.arpa|svc)")


@dataclass(frozen=True)
class Origins:
    hosts: Collection[str]
    # The web origins that may call, or "*".
    cors: Collection[str]

    def _invited(self, origin: str) -> bool:
        return bool(origin) and ("*" in self.cors or origin in self.cors)

    def check(self, host: str, origin: str) -> None:
        """`host` and `origin` are the request's headers."""
        name = re.sub(r"\.?(:\d+)?$", "", host.lower())
        if not _NOT_A_PUBLIC_NAME.fullmatch(name) and name not in map(str.lower, self.hosts):
            raise Forbidden(f"to be reached as {name}, kvmesh must be started with --allowed-host {name}, or a key")
        # Desktop apps send origins such as app://, which no web page can.
        foreign = origin == "null" or (origin.startswith("http") and origin.partition("://")[2] != host)
        if foreign and not self._invited(origin):
            raise Forbidden("requests from other web origins are refused, unless --cors-origin names them")

    def cors_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """For the response to a request with these headers."""
        if not self._invited(origin := headers.get("Origin", "")):
            return {}
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": headers.get("Access-Control-Request-Headers", ""),
            "Access-Control-Expose-Headers": "x-request-id, x-kvmesh-source, retry-after",
            "Vary": "Origin",
        }
