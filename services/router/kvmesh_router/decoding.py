"""Reads a client's JSON into a type, and names the field that does not fit."""

import re

import msgspec

from kvmesh.errors import BadRequest


def decode[T](body: bytes, shape: type[T], name: str = "the body") -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        path = re.search(r"at `\$\.([^`]*)`", str(error))
        missing = re.search(r"required field `([^`]*)`", str(error))
        field = ".".join(found[1] for found in (path, missing) if found)
        # It may quote a value of any length.
        cause = str(error).partition(" - at ")[0][:200]
        raise BadRequest(f"`{field}`: {cause}" if field else f"{name}: {cause}", param=field or None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"{name} is not valid JSON: {error}") from None
