"""Reads a client's JSON into a type, and names the field that does not fit."""

import codecs
import re
from typing import TypeVar

import msgspec

from kvmesh.errors import BadRequest

T = TypeVar("T")


def decode(body: bytes, shape: type[T], name: str = "the body") -> T:
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=shape)
    except msgspec.ValidationError as error:
        path = re.search(r"at `\$\.([^`]*)`", str(error))
        missing = re.search(r"required field `([^`]*)`", str(error))
        field = ".".join(found[1] for found in (path, missing) if found)
        cause = str(error).partition(" - at ")[0]
        raise BadRequest(f"`{field}`: {cause}" if field else f"{name}: {cause}", param=field or None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"{name} is not valid JSON: {error}") from None
    except RecursionError:
        raise BadRequest(f"{name} is nested too deeply") from None
