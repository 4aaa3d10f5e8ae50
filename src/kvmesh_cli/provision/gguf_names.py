"""What the names of GGUF files say: which are shards of one model, and in which quantization."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from kvmesh.errors import SetupError

# The usual compromise and others of its size, then larger ones, then the unquantized ones.
PREFERRED = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_K", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4"),
    *("Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0"),
    *("F16", "FP16", "BF16", "F32"),
)

_SHARD = re.compile(r"(?P<base>.+)-\d{5}-of-(?P<count>\d{5})\.gguf")
_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|MXFP4)(?![A-Z0-9])")
# GGUF files that accompany a model: vision projectors, draft heads and importance matrices.
_COMPANION = re.compile(r"mmproj|^mtp-|^imatrix|\.imatrix\.gguf$", re.IGNORECASE)


@dataclass(frozen=True, order=True)
class Variant:
    """One model, in one quantization."""

    base: str
    files: tuple[str, ...]

    @property
    def name(self) -> str:
        return PurePosixPath(self.base).name

    @property
    def quant(self) -> str | None:
        labels = _QUANT.findall(self.base.upper())
        return labels[-1] if labels else None


def variant_of(file: str) -> Variant:
    """The model that a file is part of, with every shard that it should have."""
    if shard := _SHARD.fullmatch(file):
        base, count = shard["base"], shard["count"]
        return Variant(base, tuple(f"{base}-{n:05}-of-{count}.gguf" for n in range(1, int(count) + 1)) or (file,))
    return Variant(re.sub(r"(?i)\.gguf$", "", file), (file,))


def variants(files: Iterable[str]) -> list[Variant]:
    """The models among the files. Of one that is there both whole and in shards, the whole file."""
    found = {
        variant_of(file)
        for file in files
        if file.lower().endswith(".gguf") and not _COMPANION.search(PurePosixPath(file).name)
    }
    return sorted({v.base: v for v in sorted(found, key=lambda v: -len(v.files))}.values())


def choose(offered: Sequence[Variant], quant: str | None, source: str) -> Variant:
    """The variant with this quantization or this name; with neither, one that suits most users."""
    if quant is None and len(offered) == 1:
        return offered[0]
    for wanted in [quant.upper()] if quant else PREFERRED:
        matches = (
            [v for v in offered if wanted in (v.base.upper(), f"{v.base.upper()}.GGUF")]
            or [v for v in offered if v.quant == wanted]
            or [v for v in offered if v.quant == f"UD-{wanted}"]
        )
        if len(matches) == 1:
            return matches[0]
        if matches:
            names = ", ".join(v.base for v in matches)
            raise SetupError(f"{source} has several {wanted} models; write {source}:NAME with one of {names}")
    problem = f"has no {quant} model" if quant else "has none of the usual quantizations"
    choices = ", ".join(sorted({v.quant or v.base for v in offered}))
    raise SetupError(f"{source} {problem}; write {source}:QUANT with one of {choices}")
