"""How much a request may hold. docs/api.md states these limits."""

import re
from itertools import accumulate

import msgspec

from kvmesh import rpc
from kvmesh.errors import BadRequest
from kvmesh_router.decoding import decode

# The engine recurses on whatever is nested, and dies when its stack is used up.
MOST_DEPTH = 128
MOST_REFERENCES = 2_048
MOST_RULES = 10_000
# A value of two bytes takes a hundred once it is decoded.
MOST_VALUES = 2_000_000
MOST_MESSAGES = 10_000
MOST_TOOLS = 2_048
MOST_PROMPTS = 2_048
MOST_CHOICES = 128
MOST_STOPS = 1_024

# As signed bytes, an opening bracket is 1 and a closing one -1.
_STEPS = bytes.maketrans(b"[{(]})", b"\x01\x01\x01\xff\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_NOT_STRUCTURE_OR_ESCAPE = bytes(set(_NOT_STRUCTURE) - set(b"\\/bfnrtu"))
_NOT_PARENTHESES = bytes(set(range(256)) - set(b"()"))
_CLASS = rb"\[(?:[^\]\\]++|\\.)*+\]?"
_STRING = rb'"(?:[^"\\]++|\\.)*+"?'
_LITERAL_IN_GRAMMAR = re.compile(rb"%s|%s|#[^\r\n]*" % (_STRING, _CLASS), re.DOTALL)
_LITERAL_IN_PATTERN = re.compile(rb"\\.|%s" % _CLASS, re.DOTALL)
_PATTERN = re.compile(rb'"pattern"\s*:\s*(%s)' % _STRING)


def check_size(size: int) -> None:
    if size > rpc.MAX_BODY_BYTES:
        raise BadRequest(f"the body is larger than {rpc.MAX_BODY_BYTES >> 20} MiB", status=413)


def check_json(text: bytes, name: str = "the body") -> None:
    """Measures without decoding, which is what would take the memory."""
    if len(text) <= MOST_DEPTH:
        return
    # Removing escapes is the slow step, so the text is thinned out first.
    marks = (
        text.translate(None, _NOT_STRUCTURE_OR_ESCAPE)
        .replace(b"\\\\", b"")
        .replace(b'\\"', b"")
        .translate(_STEPS, _NOT_STRUCTURE)
    )
    check_values(marks.count(b'"') // 2, name)
    # Two quotes side by side have no mark between them, and are by far the commonest.
    marks = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    check_values(marks.count(b",") + marks.count(b"\x01"), name)
    _check_depth(marks.replace(b",", b""), name)


def check_values(count: int, name: str) -> None:
    if count > MOST_VALUES:
        raise BadRequest(f"{name} holds more than {MOST_VALUES:,} values", status=413)


def check_grammar(grammar: str) -> None:
    if grammar.count("::=") > MOST_RULES:
        raise BadRequest(f"`grammar` has more than {MOST_RULES:,} rules")
    _check_groups(grammar, _LITERAL_IN_GRAMMAR, "`grammar`")


def check_schemas(text: bytes, name: str) -> None:
    """For JSON with schemas in it, whose patterns and references the engine follows."""
    if b"\\u00" in text:
        # Over gRPC it has only been measured piece by piece.
        check_json(text, name)
        text = msgspec.json.encode(decode(text, object, name))
    if text.count(b'"$ref"') > MOST_REFERENCES:
        raise BadRequest(f"{name} has more than {MOST_REFERENCES:,} uses of `$ref`")
    for found in _PATTERN.finditer(text):
        if len(found[1]) > MOST_DEPTH:
            _check_groups(decode(found[1], str, name), _LITERAL_IN_PATTERN, f"a `pattern` in {name}")


def _check_groups(text: str, literal: re.Pattern[bytes], name: str) -> None:
    if text.count("(") > MOST_DEPTH:
        rest, literals = literal.subn(b"", text.encode(), MOST_VALUES + 1)
        parentheses = rest.translate(_STEPS, _NOT_PARENTHESES)
        check_values(literals + len(parentheses) // 2, name)
        _check_depth(parentheses, name)


def _check_depth(steps: bytes, name: str) -> None:
    # Where more than that closes, the text is broken earlier on, and no parser gets further.
    if max(accumulate(memoryview(steps)[: 2 * MOST_VALUES].cast("b")), default=0) > MOST_DEPTH:
        raise BadRequest(f"{name} is nested more than {MOST_DEPTH} levels deep")
