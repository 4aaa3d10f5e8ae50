"""Tokenizes only the messages of a prompt that have not been seen lately.

The engine cuts a text at its special tokens before anything else, so each passage between two has tokens of its own.
"""

import asyncio
from collections import Counter
from contextlib import suppress

from cachetools import LRUCache

from kvmesh.errors import ApiError
from kvmesh.prefix import Name, Tokens, digest
from kvmesh_worker.literal import is_markup
from kvmesh_worker.llama.api import Api
from kvmesh_worker.template_habits import SAMPLE_CHAT

_MOST_BYTES = 16 << 20
_ENTRY_BYTES = 400
# More would hold up the event loop.
_MOST_PASSAGES = 5000


class Passages:
    def __init__(self) -> None:
        # A special token that the chat template writes into every message, with its id. Found on first use.
        self._separator: tuple[str, int] | None = None
        self._searched = False
        self._searching = asyncio.Lock()
        self._known = LRUCache[Name, Tokens](_MOST_BYTES, lambda tokens: len(tokens.packed) + _ENTRY_BYTES)

    def forget(self) -> None:
        # A call that is running goes on with the old one.
        self._known = LRUCache(_MOST_BYTES, self._known.getsizeof)

    async def tokenize(self, api: Api, text: str, scope: bytes) -> Tokens:
        """Passages are known only within a `scope`, so that nobody can time what others have sent."""
        async with self._searching:
            if not self._searched:
                with suppress(ApiError):
                    self._separator = await self._find_separator(api)
                self._searched = True
        splits = self._separator and text.count(self._separator[0]) < _MOST_PASSAGES
        tokens = await self._in_passages(api, text, scope, *self._separator) if self._separator and splits else None
        return tokens or await api.tokenize(text)

    async def _find_separator(self, api: Api) -> tuple[str, int] | None:
        text = await api.apply_template({"messages": SAMPLE_CHAT})
        tokens = (await api.call("/tokenize", {"content": text, "with_pieces": True}))["tokens"]
        pieces = ((token["piece"], token["id"]) for token in tokens if isinstance(token["piece"], str))
        whole = await api.tokenize(text)
        for separator, _ in Counter(each for each in pieces if is_markup(each[0])).most_common():
            if await self._in_passages(api, text, b"", *separator) == whole:
                return separator
        return None

    async def _in_passages(self, api: Api, text: str, scope: bytes, separator: str, token: int) -> Tokens | None:
        """None if the separator turns out to be part of a longer token."""
        known, parts = self._known, text.split(separator)
        # With the separator on both sides, since it may strip the whitespace beside it.
        ends = [(at > 0, at < len(parts) - 1) for at in range(len(parts))]
        texts = [
            separator * before + part + separator * after for part, (before, after) in zip(parts, ends, strict=True)
        ]
        names = [digest(scope, bytes(end), each.encode()) for each, end in zip(texts, ends, strict=True)]
        found = {name: known[name] for name in names if name in known}
        if new := list({name: at for at, name in enumerate(names) if name not in found}.values()):
            # Only the first text of a call begins a prompt.
            lead = [""] if new[0] else []
            answers = (await api.tokenize_each([*lead, *(texts[at] for at in new)]))[len(lead) :]
            for at, ids in zip(new, answers, strict=True):
                before, after = ends[at]
                if (before and ids[:1] != [token]) or (after and ids[before:][-1:] != [token]):
                    return None
                found[names[at]] = tokens = Tokens.of(ids[before:])
                if known.getsizeof(tokens) <= _MOST_BYTES:
                    known[names[at]] = tokens
        return Tokens(b"".join(found[name].packed for name in names))
