"""Who may call, and as which tenant."""

import hmac
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kvmesh.errors import Forbidden, SetupError, Unauthorized
from kvmesh.prefix import digest
from kvmesh.trust import is_loopback, read_text


@dataclass(frozen=True)
class Keys:
    # Each API key's tenant, by the key's digest.
    tenants: Mapping[bytes, bytes] = field(default_factory=dict, repr=False)
    admin: bytes = field(default=b"", repr=False)
    # The names that the keys file gives to tenants.
    names: Mapping[bytes, str] = field(default_factory=dict)

    @classmethod
    def load(cls, api_keys: Iterable[str], file: Path | None, admin_key: str | None) -> Keys:
        entries = [*(("--api-key", key, "") for key in api_keys), *(_entries(file) if file else ())]
        tenants: dict[bytes, bytes] = {}
        for source, key, group in entries:
            name = _checked(key, source)
            tenant = _named(group) if group else _alone(name)
            if tenants.setdefault(name, tenant) != tenant:
                raise SetupError(f"{source}: this key already belongs to another tenant")
        names = {_named(group): group for _, _, group in entries if group}
        return cls(tenants, b"" if admin_key is None else _checked(admin_key, "--admin-key"), names)

    def _tenant_of(self, key_digest: bytes) -> bytes:
        return self.tenants.get(key_digest) or _alone(key_digest)

    @property
    def every_tenant(self) -> set[bytes]:
        """Those of the API keys, and the admin key's own."""
        return {self._tenant_of(key) for key in (*self.tenants, self.admin) if key}

    def possible_tenants(self, text: str) -> set[bytes]:
        """The tenant with that name and the tenant of that key, whether or not either is still known."""
        return {_named(text.strip()), self._tenant_of(digest(text.strip().encode(errors="replace")))}

    def check_listen(self, host: str, *, allow_keyless: bool) -> None:
        if not (self.tenants or allow_keyless or is_loopback(host)):
            raise SetupError(
                f"refusing to listen on {host} without a key, since anyone who reaches it could use the model: "
                "give --api-key or --keys-file, or --allow-keyless"
            )

    def tenant(self, headers: Mapping[str, str]) -> bytes:
        """The caller's tenant, which is empty on a server without API keys. Raises Unauthorized."""
        if not self.tenants:
            return b""
        for given in _presented(headers):
            found = [tenant for name, tenant in self.tenants.items() if hmac.compare_digest(name, given)]
            if found or hmac.compare_digest(self.admin, given):
                return found[0] if found else _alone(given)
        raise Unauthorized("the API key is missing or wrong: send it as `Authorization: Bearer KEY` or `x-api-key`")

    def check_admin(self, headers: Mapping[str, str]) -> None:
        """Raises Unauthorized for a stranger, and Forbidden for a tenant."""
        if not (self.tenants or self.admin) or any(hmac.compare_digest(self.admin, key) for key in _presented(headers)):
            return
        refusal = Forbidden if self.tenant(headers) else Unauthorized
        raise refusal("this needs the admin key" + ("" if self.admin else ": start kvmesh with --admin-key"))


def _named(name: str) -> bytes:
    return digest(b"group", name.encode(errors="replace"))


def _alone(key_digest: bytes) -> bytes:
    return digest(b"key", key_digest)


def _presented(headers: Mapping[str, str]) -> list[bytes]:
    """Some agents fill one header with a placeholder, so both count."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [digest(key.strip().encode(errors="replace")) for key in keys if key]


def _checked(key: str, source: str) -> bytes:
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()) or " " in key:
        raise SetupError(f"{source}: a key must be one word of printable ASCII")
    return digest(key.encode())


def _entries(file: Path) -> Iterator[tuple[str, str, str]]:
    """Where each key stands, the key, and its tenant's name if it has one."""
    text = read_text(file, "the keys file")
    lines = [f" {line}".replace("\t", " ").partition(" #")[0].split() for line in text.splitlines()]
    if not any(lines):
        raise SetupError(f"{file} holds no key")
    for number, words in enumerate(lines, 1):
        # A guess at another format could make a tenant's name a valid key.
        if len(words) > 2 or (words and words[0].endswith((":", ","))):
            raise SetupError(f"{file}, line {number}: expected KEY or KEY TENANT")
        if words:
            yield f"{file}, line {number}", words[0], "".join(words[1:])
