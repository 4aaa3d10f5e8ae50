"""What made a prompt's text differ from an earlier one's. No I/O."""

import re
from dataclasses import dataclass
from functools import cached_property

from kvmesh.prefix import common_prefix
from kvmesh_worker.misses.outline import Outline, Part, find_name

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DATE = re.compile(
    rf"""\b(?: \d{{4}}([-/.])\d\d?\1\d\d?(?:T[\d:.]+)? | \d\d?([-/.])\d\d?\2(?:\d{{4}}|\d\d)
    | \d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\ ?[ap]m)?
    | {_MONTH}\ +\d\d?(?!:\d)(?:st|nd|rd|th)?(?:,?\ \d{{4}})?
    | (?:\d\d?(?:st|nd|rd|th|\.)?\ (?:of\ )?)?{_MONTH},?\ \d{{4}}
    | \d\d?(?:st|nd|rd|th|\.)?\ (?:of\ )?{_MONTH}
    | (?:mon|tues|wednes|thurs|fri|satur|sun)day | (?:mon|tue|wed|thu|fri|sat|sun)(?=,?\ (?:\d|{_MONTH}\ ))
    | 20\d\d[01]\d[0-3]\d(?:[T_-]?\d{{6}})? | 1[5-9]\d{{8}}(?:\d{{3}}|\.\d+)?
    )Z?\b | \d{{4}}\u5e74\d\d?\u6708\d\d?""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# Letters mixed with digits, a long number, or any value that is labelled as an id.
_ID = re.compile(
    r"""\b(?=[\w-]*\d)(?:[0-9a-f]{6,}|[\w-]{12,})\b | \b[0-9a-f]{8,}\b | \b(?=\w{8})\w*\d[a-z]+\d\w*
    | (?:\b|_|(?-i:(?=I)))(?:id|uuid|nonce|session|request|trace)\b["']?
      (?:\ ?[:=\#]\ ?["']?[\w-]+|\ [\w-]*\d[\w-]*)""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_THOUGHT = re.compile(
    r"<(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[THINK\]|<\|START_THINKING\|>|<\|channel\|?>(?:analysis|thought)"
)
_NO_THOUGHT = re.compile(r"\s*(?:</|\[/|<\|END|<channel)")
# A date or an id lies within this many characters of where it differs, and so does the text that is shown.
_NEAR = 100
# Enough of the markup before a message to tell its beginning from the middle of one.
_MARKUP = 8
_PROBE = 400


def _covers(pattern: re.Pattern[str], text: str, offset: int) -> bool:
    found = pattern.finditer(text, max(0, offset - _NEAR), offset + _NEAR)
    return any(match.start() <= offset <= match.end() for match in found)


def _begins_thought(text: str, offset: int) -> bool:
    """Whether reasoning that is not empty begins at that character, or has just begun."""
    for tag in _THOUGHT.finditer(text, max(0, offset - _NEAR), offset + _NEAR):
        ahead, behind = text[offset : tag.start()], text[tag.end() : offset]
        if not (ahead + behind).strip() and not _NO_THOUGHT.match(text, tag.end()):
            return True
    return False


@dataclass(frozen=True)
class Difference:
    earlier: str
    text: str
    # Of `text`.
    outline: Outline

    @cached_property
    def offset(self) -> int:
        return common_prefix(self.earlier.encode("utf-32-le"), self.text.encode("utf-32-le")) // 4

    @cached_property
    def part(self) -> Part | None:
        return self.outline.at(self.offset)

    @property
    def excerpts(self) -> tuple[str, str]:
        near = slice(max(0, self.offset - _NEAR // 2), self.offset + _NEAR)
        return self.earlier[near], self.text[near]

    @property
    def in_last_message(self) -> bool:
        """Or may be, in a prompt that the client has put together itself."""
        return self.part in self.outline.messages[-1:] if self.part else self.cause == "edit"

    @property
    def after_an_exchange(self) -> bool:
        """Whether both prompts begin with the same question and answer."""
        return {"user", "assistant"} <= {part.name for part in self.outline.messages if part.end < self.offset}

    @cached_property
    def cause(self) -> str:
        if self._reordered():
            return "tool_order"
        if _begins_thought(self.earlier, self.offset) and not _begins_thought(self.text, self.offset):
            return "reasoning"
        # Before dates and ids, since the message that went and the one that took its place may each begin with one.
        if self._trimmed():
            return "trimmed"
        for pattern, cause in ((_UUID, "id"), (_DATE, "date"), (_ID, "id")):
            if _covers(pattern, self.earlier, self.offset) and _covers(pattern, self.text, self.offset):
                return cause
        return "edit"

    def _reordered(self) -> bool:
        if not (self.part and self.part.field == "tools"):
            return False
        places = [at for tool in self.outline.tools if (at := find_name(self.earlier, tool.name)) >= 0]
        before, after = (sorted(text[self.offset : self.part.end]) for text in (self.earlier, self.text))
        # The keys of one tool's schema may have changed places too.
        return places != sorted(places) or (bool(after) and before == after)

    def _moved_from(self, message: Part) -> int:
        """Where that message began in the earlier prompt, if that was further on, or -1."""
        start = max(0, message.start - _MARKUP)
        probe = self.text[start : min(message.end + _MARKUP, start + _PROBE)]
        return -1 if self.earlier.startswith(probe, start) else self.earlier.find(probe, start)

    def _trimmed(self) -> bool:
        if not self.outline.messages:
            gone = self.earlier.find(self.text[self.offset : self.offset + _NEAR], self.offset) - self.offset
            # After a long system prompt the front of a conversation lies late, but then it has also gone on.
            return gone > _NEAR and (2 * self.offset < len(self.text) or not self.earlier.endswith(self.text[-_NEAR:]))
        history = [part for part in self.outline.messages if part.name not in ("system", "developer")]
        # Clients often keep the first question, or the first exchange.
        if self.part not in history[:3]:
            return False
        first, *rest = history[history.index(self.part) :]
        if self._moved_from(first) >= 0:
            return True
        # A note or a summary may stand for what went. Then the earlier prompt has more turns before the next message.
        for before, message in zip((first, *rest), rest[:2], strict=False):
            if (found := self._moved_from(message)) >= 0 and (markup := self.text[before.end : message.start]):
                turns = self.earlier.count(markup, self.offset, found + _MARKUP)
                return turns > self.text.count(markup, self.offset, message.start)
        return False
