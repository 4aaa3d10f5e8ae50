"""A Hugging Face tokenizer, with the bytes of each token and the tokens that end a reply. Blocking."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from kvmesh.errors import SetupError
from kvmesh.prefix import digest
from kvmesh_worker.literal import SpecialTokens, is_markup

# These end a reply wherever a tokenizer has them: many configurations name only one.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<|im_end|>", "<|im_start|>", "<end_of_turn>"),
    *("<|eot_id|>", "<|eom_id|>", "<|start_header_id|>"),
)
_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_symbols() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on."""
    spare = map(chr, itertools.count(256))
    return {chr(byte) if chr(byte).isprintable() and byte != 32 else next(spare): byte for byte in range(256)}


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any]) if path.exists() else {}
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"{path} cannot be read: {error}") from None


class Vocabulary:
    def __init__(self, file: Path) -> None:
        """`file` is a tokenizer.json. The model's other descriptions are read from beside it."""
        try:
            text = file.read_text("utf-8-sig")
            self._tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # the library has no type of its own
            raise SetupError(f"{file} is not a tokenizer that can be read: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.folder, self.name = file.parent, digest(text.encode())
        self.settings = self.read("special_tokens_map.json") | self.read("tokenizer_config.json")
        # Such as `bos_token`, which templates use.
        self.named: dict[str, str] = {
            name: value.get("content", "") if isinstance(value, dict) else value
            for name, value in self.settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        added = self._tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: id for id, token in added.items()}
        # These never show in a reply.
        self.controls = frozenset(id for id, token in added.items() if token.special)
        self.specials = SpecialTokens(text for text, id in self.added.items() if id in self.controls or is_markup(text))
        self.pieces = self._pieces()
        self.ids = {piece: id for id, piece in enumerate(self.pieces) if piece and id not in added}
        self.endings = frozenset(self._endings())
        config = self.read("config.json")
        self.context: int | None = config.get("max_position_embeddings") or config.get("n_positions")

    def read(self, name: str) -> dict[str, Any]:
        return _read_settings(self.folder / name)

    def _pieces(self) -> list[bytes]:
        tokenizer, symbols = self._tokenizer, _byte_symbols()
        ids = range(max(tokenizer.get_vocab().values(), default=0) + 1)
        # After another token, since a decoder drops the space before the first.
        anchor = tokenizer.encode("a", add_special_tokens=False).ids[-1:]
        skip = len(tokenizer.decode(anchor, skip_special_tokens=False))

        def piece(id: int, text: str) -> bytes:
            name = tokenizer.id_to_token(id) or ""
            if name in self.added:
                return name.encode()
            if byte := _BYTE.fullmatch(name):
                return bytes.fromhex(byte[1])
            if "\ufffd" in text and all(symbol in symbols for symbol in name):
                return bytes(symbols[symbol] for symbol in name)
            return text[skip:].encode()

        texts = tokenizer.decode_batch([[*anchor, id] for id in ids], skip_special_tokens=False)
        return list(map(piece, ids, texts, strict=True))

    def _endings(self) -> Iterable[int]:
        yield from (self.added[text] for text in _ENDINGS if text in self.added)
        if (named := self._tokenizer.token_to_id(self.named.get("eos_token", ""))) is not None:
            yield named
        for file in ("generation_config.json", "config.json"):
            listed = self.read(file).get("eos_token_id")
            yield from (id for id in (listed if isinstance(listed, list) else [listed]) if type(id) is int and id >= 0)

    def encode(self, texts: list[str], *, opening: bool = False) -> list[list[int]]:
        """With `opening` each text begins a prompt, and gets the tokens that the tokenizer puts there."""
        # Unlike `encode`, this lets other threads run meanwhile.
        found = [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=opening)]
        # A text that came from the chat template has its first token already.
        return [ids[1:] if opening and ids[1:2] == ids[:1] != [] and self._is_bos(ids[0]) else ids for ids in found]

    def _is_bos(self, id: int) -> bool:
        return self._tokenizer.encode("").ids[:1] == [id]

    def piece(self, id: int) -> bytes:
        """A model may have more tokens than its tokenizer."""
        return self.pieces[id] if id < len(self.pieces) else b""

    def shown(self, id: int) -> bytes:
        return b"" if id in self.controls else self.piece(id)
