"""Removes what agents change in every request although it means nothing to the model."""

import re
from typing import Any

import msgspec
from msgspec import Raw

from kvmesh_router.decoding import decode

# Matched field by field, since a proxy may have joined the line to the next with nothing in between.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:(?:[ \t]*[\w.-]+=[^;\s]*;?)*\s*")
_MARKS = (b"x-anthropic-billing-header:", b'"cache_control"')


def may_occur(body: bytes) -> bool:
    return any(mark in body for mark in _MARKS)


def without_billing_line(text: str) -> str:
    return _BILLING_LINE.sub("", text)


def steady(messages: Raw) -> Raw:
    """Chat messages, already checked, without billing lines and `cache_control` markers."""
    kept = []
    for message in decode(bytes(messages), list[dict[str, Any]]):
        content = message.get("content")
        for holder in (message, *(content if isinstance(content, list) else ())):
            holder.pop("cache_control", None)
        if message["role"] in ("system", "developer") and content:
            message["content"] = without_billing_line(content) if isinstance(content, str) else _steady_parts(content)
            if not message["content"]:
                continue
        kept.append(message)
    return Raw(msgspec.json.encode(kept))


def _steady_parts(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for part in parts:
        if isinstance(part.get("text"), str):
            part["text"] = without_billing_line(part["text"])
    return [part for part in parts if part.get("text") != ""]
