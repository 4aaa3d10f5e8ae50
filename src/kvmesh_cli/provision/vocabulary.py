"""Restates a tokenizer.json in the terms of llama.cpp's own tokenizers, or refuses it."""

import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import msgspec

from kvmesh.errors import SetupError
from kvmesh_cli.provision import checkpoint

_SPACE = "▁"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Pattern(msgspec.Struct, frozen=True, rename="pascal"):
    regex: str | None = None
    string: str | None = None


class _Step(msgspec.Struct, frozen=True):
    """A normalizer or pre-tokenizer, with those of its settings that can change the tokens."""

    type: str
    normalizers: tuple[_Step, ...] = ()
    pretokenizers: tuple[_Step, ...] = ()
    pattern: _Pattern | None = None
    behavior: str | None = None
    invert: bool = False
    individual_digits: bool = False
    add_prefix_space: bool = False
    use_regex: bool = True
    prepend: str | None = None
    content: str | None = None
    replacement: str | None = None
    prepend_scheme: str | None = None
    split: bool = True

    def flat(self) -> tuple[_Step, ...]:
        if self.type != "Sequence":
            return (self,)
        return tuple(step for child in self.normalizers + self.pretokenizers for step in child.flat())


class _Added(msgspec.Struct):
    id: int
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _Bpe(msgspec.Struct):
    type: str = "BPE"
    vocab: dict[str, int] | list[object] = {}  # a list in Unigram models
    merges: list[str | tuple[str, str]] = []
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _Tokenizer(msgspec.Struct):
    model: _Bpe
    added_tokens: list[_Added] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None

    @property
    def steps(self) -> tuple[_Step, ...]:
        return tuple(step for stage in (self.normalizer, self.pre_tokenizer) if stage for step in stage.flat())


class _Generation(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


_LLAMA3 = (_Step("Split", pattern=_Pattern(_LLAMA3_WORDS), behavior="Isolated"), _Step("ByteLevel", use_regex=False))

# The engine knows its ways of splitting text only by name. The flag is `ignore_merges`, which each name implies.
_BYTE_LEVEL: dict[tuple[tuple[_Step, ...], bool], str] = {
    ((_Step("ByteLevel"),), False): "gpt-2",
    ((_Step("Digits", individual_digits=True), _Step("ByteLevel")), False): "smollm",
    (_LLAMA3, True): "llama-bpe",
    (_LLAMA3, False): "smaug-bpe",
}

_MARK_SPACES = _Step("Replace", pattern=_Pattern(string=" "), content=_SPACE)

# The ways to write SentencePiece's handling of spaces, and whether each puts one before the text.
_SENTENCEPIECE: dict[tuple[_Step, ...], bool] = {
    (_Step("Prepend", prepend=_SPACE), _MARK_SPACES): True,
    (_MARK_SPACES,): False,
    **{
        (_Step("Metaspace", replacement=_SPACE, prepend_scheme=scheme, split=False),): scheme != "never"
        for scheme in ("always", "first", "never")
    },
}


@dataclass(frozen=True)
class ByteLevel:
    splitter: str
    merges: list[str]

    def add_to(self, file: gguf.GGUFWriter) -> None:
        file.add_tokenizer_model("gpt2")
        file.add_tokenizer_pre(self.splitter)
        file.add_token_merges(self.merges)


@dataclass(frozen=True)
class SentencePiece:
    space_prefix: bool
    scores: list[float]

    def add_to(self, file: gguf.GGUFWriter) -> None:
        file.add_tokenizer_model("llama")
        file.add_tokenizer_pre("default")
        file.add_add_space_prefix(self.space_prefix)
        file.add_token_scores(self.scores)


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: list[gguf.TokenType]
    algorithm: ByteLevel | SentencePiece
    special: gguf.SpecialVocab
    """The special tokens and the chat template."""

    def add_to(self, file: gguf.GGUFWriter) -> None:
        file.add_token_list(self.tokens)
        file.add_token_types(self.types)
        self.algorithm.add_to(file)
        self.special.add_to_gguf(file, quiet=True)


def read(folder: Path, size: int) -> Vocabulary:
    """The folder's tokenizer, padded to `size`, the number of rows in the model's embeddings."""
    tokenizer = checkpoint.read_json(folder / checkpoint.TOKENIZER, _Tokenizer)
    model = tokenizer.model
    if model.type != "BPE" or isinstance(model.vocab, list):
        raise SetupError(f"its tokenizer is {model.type}, and only BPE converts")
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise SetupError("its tokenizer marks the parts of words")

    entries = {index: (text, _type(text, model)) for text, index in model.vocab.items()}
    for added in tokenizer.added_tokens:
        if added.lstrip or added.rstrip or added.single_word:
            raise SetupError(f"its token {added.content} depends on the spaces around it, which GGUF cannot record")
        if added.id not in entries or entries[added.id][1] == gguf.TokenType.NORMAL:
            entries[added.id] = added.content, gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    if max(entries, default=0) >= size:
        raise SetupError(f"its tokenizer has {max(entries) + 1} tokens, but the model only {size}")
    rows = [entries.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(size)]

    algorithm = _sentencepiece(tokenizer, rows) if model.byte_fallback else _byte_level(tokenizer)
    return Vocabulary([text for text, _ in rows], [kind for _, kind in rows], algorithm, _special(folder, size))


def _type(text: str, model: _Bpe) -> gguf.TokenType:
    if model.byte_fallback and text == model.unk_token:
        return gguf.TokenType.UNKNOWN
    if model.byte_fallback and _BYTE.fullmatch(text):
        return gguf.TokenType.BYTE
    return gguf.TokenType.NORMAL


def _merges(model: _Bpe) -> list[str]:
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in model.merges]


def _unknown_steps(tokenizer: _Tokenizer) -> SetupError:
    steps = ", ".join(step.type for step in tokenizer.steps) or "none"
    return SetupError(f"its pre-tokenizer ({steps}) is not that of Llama, SmolLM or GPT-2")


def _byte_level(tokenizer: _Tokenizer) -> ByteLevel:
    splitter = _BYTE_LEVEL.get((tokenizer.steps, tokenizer.model.ignore_merges))
    if splitter is None:
        raise _unknown_steps(tokenizer)
    return ByteLevel(splitter, _merges(tokenizer.model))


def _sentencepiece(tokenizer: _Tokenizer, rows: list[tuple[str, gguf.TokenType]]) -> SentencePiece:
    if tokenizer.steps not in _SENTENCEPIECE or tokenizer.model.ignore_merges:
        raise _unknown_steps(tokenizer)
    if sum(kind == gguf.TokenType.BYTE for _, kind in rows) != 256:
        raise SetupError("its tokenizer falls back on bytes, but does not have all 256")
    # The engine joins any two neighbours that spell a token, best score first. That equals a list of merges only
    # if the list has every such pair, as one that was made from a SentencePiece model does.
    merges = _merges(tokenizer.model)
    listed = set(merges)
    pieces = {text for text, kind in rows if kind == gguf.TokenType.NORMAL}
    for piece in pieces:
        for left, right in ((piece[:cut], piece[cut:]) for cut in range(1, len(piece))):
            if left in pieces and right in pieces and f"{left} {right}" not in listed:
                raise SetupError("its tokenizer's merges are not those of a SentencePiece model")
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault(merge.replace(" ", ""), rank)
    return SentencePiece(_SENTENCEPIECE[tokenizer.steps], [-float(ranks.get(text, len(merges))) for text, _ in rows])


def _special(folder: Path, size: int) -> gguf.SpecialVocab:
    try:
        special = gguf.SpecialVocab(folder, n_vocab=size, special_token_types=("bos", "eos", "unk", "pad"))
    except (OSError, ValueError, AttributeError) as error:
        raise SetupError(f"its tokenizer_config.json or chat template cannot be read: {error}") from error
    # Left unsaid, the engine would add a first token for some tokenizers that do not.
    special.add_special_token.setdefault("bos", False)

    # Chat models often stop at several tokens, for which GGUF has three places.
    described = checkpoint.GENERATION if (folder / checkpoint.GENERATION).exists() else checkpoint.CONFIG
    stops = checkpoint.read_json(folder / described, _Generation).eos_token_id
    ids = special.special_token_ids
    for stop in [stops] if isinstance(stops, int) else stops or []:
        free = [place for place in ("eos", "eot", "eom") if place not in ids]
        if free and 0 <= stop < size and stop not in (ids.get("eos"), ids.get("eot")):
            ids[free[0]] = stop
    return special
