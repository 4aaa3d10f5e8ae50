"""Asks a llama-server which of its tokens are special."""

import asyncio

import msgspec

from kvmesh.tasks import in_thread
from kvmesh_worker.literal import SpecialTokens, is_markup
from kvmesh_worker.llama.api import Api

# Small enough that decoding one reply does not hold up the streams.
_BATCH = 8192


class _Token(msgspec.Struct, gc=False):
    id: int
    # A list of bytes if it is not valid UTF-8.
    piece: str | list[int]


class _Pieces(msgspec.Struct):
    tokens: list[_Token]


class Vocabulary:
    """Read on first use. The engine does not tell a token's type, and matches user-defined ones whatever we ask."""

    def __init__(self) -> None:
        self._specials: SpecialTokens | None = None
        self._reading = asyncio.Lock()

    async def specials(self, api: Api) -> SpecialTokens:
        async with self._reading:
            if not self._specials:
                ids = range((await api.call("/v1/models"))["data"][0]["meta"]["n_vocab"])
                batches = [await _specials_among(api, ids[at : at + _BATCH]) for at in range(0, len(ids), _BATCH)]
                self._specials = await in_thread(SpecialTokens, (piece for batch in batches for piece in batch))
            return self._specials


async def _specials_among(api: Api, ids: range) -> list[str]:
    reply = await api.read("/tokenize", {"content": list(ids), "with_pieces": True})
    tokens = msgspec.json.decode(reply, type=_Pieces).tokens
    pieces = {token.id: token.piece for token in tokens if isinstance(token.piece, str)}
    # A control token is one that its own text gives only with `parse_special`. None is a plain word.
    doubtful = {id: piece for id, piece in pieces.items() if not (piece.strip().isalnum() or is_markup(piece))}
    asked = ({"content": list(doubtful.values()), "parse_special": parse} for parse in (True, False))
    parsed, plain = [set((await api.call("/tokenize", body))["tokens"]) for body in asked]
    controls = [doubtful[id] for id in (parsed - plain) & doubtful.keys()]
    return controls + list(filter(is_markup, pieces.values()))
