"""Where a request's messages and tools lie in its prompt's text, whatever the chat template. No I/O."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

# Any other role is the client's own text.
_ROLES = ("system", "developer", "user", "assistant", "tool")
# What comes before a tool's name in its JSON.
_TOOL_LEAD = len('{"type": "function", "function": {"name": "')
# Each search for a text that the template has changed runs to the end of the prompt.
_MOST_UNFOUND = 64
_MOST_TOOLS = 512


@dataclass(frozen=True)
class Part:
    """A message or a tool, and the characters of the prompt that it is known to take up."""

    field: str
    index: int
    # A role, or a tool's name.
    name: str
    start: int
    end: int
    # Whether tool calls follow `end`.
    calls: bool = False

    def label(self, *, private: bool) -> str:
        public = self.field == "messages" and self.name in _ROLES
        return f"{self.field}[{self.index}]" + (f" ({self.name[:64]})" if private or public else "")


def _objects(fields: Mapping[str, Raw], name: str) -> list[dict[str, Any]]:
    return msgspec.json.decode(fields.get(name, b"null"), type=list[dict[str, Any]] | None) or []


def _name(tool_or_call: Mapping[str, Any]) -> str:
    match tool_or_call:
        case {"function": {"name": str(name)}}:
            return name
    return ""


def _texts(message: Mapping[str, Any]) -> Iterator[str]:
    content = message.get("content")
    for text in [part.get("text") for part in content] if isinstance(content, list) else [content]:
        # Templates trim text, and some cut reasoning out of it.
        if isinstance(text, str) and (kept := text.rpartition("</think>")[2].strip()):
            yield kept
    yield from map(_name, message.get("tool_calls") or ())


def find_name(text: str, name: str) -> int:
    """Where a tool is declared, or -1. In JSON that is the one place where its name has plain quotes."""
    if (at := text.find(f'"{name}"')) >= 0:
        return at + 1
    found = re.search(rf"{re.escape(name)}(?<!\w{re.escape(name)})(?!\w)", text)
    return found.start() if found else -1


def _tools(fields: Mapping[str, Raw], text: str) -> list[Part]:
    tools = _objects(fields, "tools")[:_MOST_TOOLS]
    starts = sorted((find_name(text, _name(tool)), index) for index, tool in enumerate(tools) if _name(tool))
    if not (starts := [(max(0, at - _TOOL_LEAD), index) for at, index in starts if at >= 0]):
        return []
    last = msgspec.json.format(msgspec.json.encode(tools[starts[-1][1]]), indent=0).decode()
    ends = [*(at for at, _ in starts[1:]), starts[-1][0] + len(last)]
    return [Part("tools", index, _name(tools[index]), at, end) for (at, index), end in zip(starts, ends, strict=True)]


def _messages(fields: Mapping[str, Raw], text: str, tools: Sequence[Part]) -> Iterator[Part]:
    cursor, unfound = 0, 0
    for index, message in enumerate(_objects(fields, "messages")):
        starts = []
        for piece in _texts(message):
            at = text.find(piece, cursor)
            # A short message may occur in a tool's description. The last tool's end is only an estimate.
            if tools and tools[0].start <= at < tools[-1].end:
                at = max(at, text.find(piece, tools[-1].end))
            if at >= 0:
                starts.append(at)
                cursor = at + len(piece)
            elif (unfound := unfound + 1) > _MOST_UNFOUND:
                return
        if starts:
            yield Part("messages", index, message["role"], starts[0], cursor, bool(message.get("tool_calls")))


@dataclass(frozen=True)
class Outline:
    """Empty for a prompt without a template."""

    messages: Sequence[Part] = ()
    tools: Sequence[Part] = ()

    @classmethod
    def of_chat(cls, fields: Mapping[str, Raw], text: str) -> Outline:
        tools = _tools(fields, text)
        return cls(list(_messages(fields, text, tools)), tools)

    def at(self, offset: int) -> Part | None:
        """The part with that character. Markup belongs to the message that follows it."""
        # Where two tools meet, it is the later one.
        for part in (*self.messages, *reversed(self.tools)):
            if part.start <= offset <= part.end:
                return part
        before = [part for part in self.messages if part.end < offset]
        if before and (before[-1].calls or len(before) == len(self.messages)):
            return before[-1]
        return self.messages[len(before)] if self.messages else None
