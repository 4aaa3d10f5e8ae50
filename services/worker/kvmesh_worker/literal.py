"""Renders a chat so that the text of its messages stays text, and only the template makes special tokens.

Wherever a special token could begin in a message, a mark is put after its first character. The template carries the
marks along, and the result is tokenized in parts, cut at those marks that did end up inside a special token.
"""

import re
import secrets
import unicodedata
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from itertools import chain

import msgspec

from kvmesh.errors import BadRequest
from kvmesh.prefix import Tokens
from kvmesh.tasks import in_thread
from kvmesh_worker.engine import Request

ApplyTemplate = Callable[[Mapping[str, object]], Awaitable[str]]
# Tokenizes each text by itself; only the first begins a prompt.
TokenizeEach = Callable[[list[str]], Awaitable[list[list[int]]]]

# Some templates make a special token out of the role.
_ROLES = ("system", "developer", "user", "assistant", "tool")
# SentencePiece puts a space before every text. A later part follows this, which takes the space and is dropped.
_LEAD = "\n"


def is_markup(piece: str) -> bool:
    """Whether a token looks like `<think>` or `[INST]`. Training makes no such tokens: they are added ones."""
    return any(map(str.isalnum, piece)) and all(unicodedata.category(end)[0] in "PS" for end in (piece[0], piece[-1]))


class SpecialTokens:
    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces = {piece for piece in pieces if len(piece) > 1 and not piece.isspace()}
        self._beginnings = {piece[:end] for piece in self._pieces for end in range(1, len(piece))}
        self._openers = re.compile("|".join({re.escape(piece[0]) for piece in self._pieces}) or "(?!)")
        # It survives a template's `tojson` and `lower`, and no client can know it.
        self._mark = secrets.token_hex(16)

    def _begins(self, text: str, start: int, *, unfinished_at: int | None = None) -> bool:
        end = start + 1
        while (piece := text[start:end]) not in self._pieces:
            if piece not in self._beginnings:
                return False
            if end in (len(text), unfinished_at):
                return end == unfinished_at
            end += 1
        return True

    def _marked_text(self, text: str) -> str:
        # The next part or message may finish the token, also after the template has trimmed both.
        end = len(text.rstrip())

        def marked(opener: re.Match[str]) -> str:
            return opener[0] + self._mark * self._begins(text, opener.start(), unfinished_at=end)

        return self._openers.sub(marked, text)

    def _marked(self, value: object, key: str = "") -> object:
        if isinstance(value, list):
            return [self._marked(item) for item in value]
        if isinstance(value, dict):
            return {self._marked_text(name): self._marked(item, name) for name, item in value.items()}
        if not isinstance(value, str):
            return value
        if key == "arguments":
            # A call's arguments are decoded on their way to the template, which would undo JSON's escapes.
            with suppress(msgspec.DecodeError):
                if (marked := self._marked(decoded := msgspec.json.decode(value))) != decoded:
                    return msgspec.json.encode(marked).decode()
        return self._marked_text(value)

    def _marked_fields(self, request: Request) -> dict[str, object]:
        try:
            fields = {name: msgspec.json.decode(request.fields.get(name, b"null")) for name in ("messages", "tools")}
            marked = {name: self._marked(value) for name, value in fields.items() if value is not None}
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadRequest(f"the messages cannot be read: {error}", param="messages") from None
        for message in fields["messages"] if isinstance(fields["messages"], list) else ():
            if isinstance(message, dict) and message.get("role") not in _ROLES:
                raise BadRequest(f"a message's role must be one of {', '.join(_ROLES)}", param="messages")
        return {**request.fields, **marked}

    def _cut(self, rendered: str) -> list[str]:
        pieces = rendered.split(self._mark)
        text, cuts, at = "".join(pieces), [0], 0
        for piece in pieces[:-1]:
            at += len(piece)
            if at and self._begins(text, at - 1):
                cuts.append(at)
        return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]

    async def render(self, request: Request, apply_template: ApplyTemplate, tokenize_each: TokenizeEach) -> Tokens:
        """Messages without a special token give the same tokens as the template and the tokenizer alone."""
        return await self._tokens(await apply_template(await in_thread(self._marked_fields, request)), tokenize_each)

    async def tokenize(self, text: str, tokenize_each: TokenizeEach) -> Tokens:
        """With no special token at all."""
        return await self._tokens(await in_thread(self._marked_text, text), tokenize_each)

    async def _tokens(self, marked: str, tokenize_each: TokenizeEach) -> Tokens:
        first, *later = self._cut(marked)
        if not later:
            return Tokens.of((await tokenize_each([first]))[0])
        opening, lead, *rest = await tokenize_each([first, _LEAD, *(_LEAD + part for part in later)])
        parts = (part[len(lead) :] if part[: len(lead)] == lead else part for part in rest)
        return Tokens.of(list(chain(opening, *parts)))
