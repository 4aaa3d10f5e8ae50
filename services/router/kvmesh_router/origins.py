"""Keeps web pages away: the API has no key, and a browser will send a page's requests to localhost."""

import re
from collections.abc import Collection

from kvmesh.errors import BadRequest

# A page can point its own DNS name at us, and is then of the same origin. It cannot own an address, a name without
# a dot, or one of these private endings.
_NOT_A_PUBLIC_NAME = re.compile(r"[\d.]+|\[.*\]|[^.]*|.*\.(localhost|local|internal|lan|home\.arpa|svc)")


def check_origin(host: str, origin: str, allowed_hosts: Collection[str]) -> None:
    """`host` and `origin` are the request's headers."""
    name = re.sub(r"\.?(:\d+)?$", "", host.lower())
    if not _NOT_A_PUBLIC_NAME.fullmatch(name) and name not in map(str.lower, allowed_hosts):
        raise BadRequest(f"to be reached as {name}, kvmesh must be started with --allowed-host {name}", status=403)
    # Desktop apps send origins such as app://, which no web page can.
    if origin == "null" or (origin.startswith("http") and origin.partition("://")[2] != host):
        raise BadRequest("requests from other web origins are refused", status=403)
