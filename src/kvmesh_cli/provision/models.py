"""Turns what the user wrote after --model into a GGUF file on this machine."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kvmesh.errors import SetupError
from kvmesh_cli.provision import cache, checkpoint, gguf_names

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Raise this when the converter's output changes, so that files which it wrote before are written again.
CONVERTER_VERSION = 1
CONVERTED_QUANTS = ("Q8_0", "F16")

REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Model:
    path: Path
    """The GGUF or its first shard. Links are kept, since the engine finds the other shards by this name."""
    name: str
    """What /v1/models calls it."""


def resolve(spec: str) -> Model:
    """The model for a GGUF file, a `FOLDER[:QUANT]` or a Hugging Face `OWNER/NAME[:QUANT]`, tried in that order.

    Downloads and converts it if need be. A model that was fetched before needs no network.
    """
    source, quant = spec, None
    if ":" in spec and not os.path.lexists(local(spec)):
        source, quant = spec.rsplit(":", 1)
    if not source:
        raise SetupError("the model is empty: give a GGUF file, a folder, or OWNER/NAME[:QUANT] on Hugging Face")
    path = local(source)
    try:
        if path.is_dir():
            return _from_folder(path, quant or None)
        if path.exists():
            if quant:
                raise SetupError(f"{source} is one file, so there is no quantization to choose; leave out :{quant}")
            variant = gguf_names.variant_of(path.name)
            return Model(_first_shard([path.parent / file for file in variant.files]), variant.name)
        if source.lower().endswith((".gguf", ".safetensors")) or source.startswith((".", "/", "~")):
            raise SetupError(f"the model file {path} does not exist")
        if not REPOSITORY.fullmatch(source):
            raise SetupError(f"the model file {source} does not exist, and a Hugging Face model is OWNER/NAME[:QUANT]")
        return _from_hub(source, quant or None)
    except OSError as error:
        raise SetupError(f"cannot read the model {spec}: {error}") from error


def local(source: str) -> Path:
    # Path.expanduser raises for a user who does not exist, where "no such file" is the better message.
    return Path(os.path.expanduser(source)).absolute()  # noqa: PTH111


def _first_shard(files: Sequence[Path]) -> Path:
    for file in files:
        if not file.is_file():
            raise SetupError(f"the model file {file} does not exist")
        with file.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise SetupError(f"{file} is not a GGUF file; for a model in safetensors, give its folder")
    return files[0]


def _from_folder(folder: Path, quant: str | None) -> Model:
    name = folder.resolve().name if folder.name == ".." else folder.name
    files = [file.name for file in folder.iterdir() if not file.name.startswith(".")]
    if offered := gguf_names.variants(files):
        if quant is None and len(offered) > 1:
            raise SetupError(f"{folder} holds several models; give one of {', '.join(v.files[0] for v in offered)}")
        variant = gguf_names.choose(offered, quant, str(folder))
        return Model(_first_shard([folder / file for file in variant.files]), name)
    _require_checkpoint(str(folder), files)
    return Model(_converted(folder, name, _converted_quant(str(folder), quant)), name)


def _from_hub(repository: str, quant: str | None) -> Model:
    name = repository.partition("/")[2]
    record = cache.folder("models") / f"{name}-{cache.key(repository, quant and quant.upper(), CONVERTER_VERSION)}.json"
    files = _recall(record)
    if not files:
        with cache.writing(record):
            files = _recall(record) or _fetch(repository, name, quant)
            draft = record.with_suffix(".partial")
            draft.write_bytes(msgspec.json.encode([str(file) for file in files]))
            draft.replace(record)
    return Model(_first_shard(files), name)


def _recall(record: Path) -> list[Path]:
    """The files that the same spec gave last time, if they are all still there."""
    try:
        files = [Path(file) for file in msgspec.json.decode(record.read_bytes(), type=list[str])]
    except OSError, msgspec.DecodeError:
        return []
    return files if all(file.is_file() for file in files) else []


def _fetch(repository: str, name: str, quant: str | None) -> list[Path]:
    from kvmesh_cli.provision import hub

    print(f"Fetching {repository} from Hugging Face", file=sys.stderr)
    snapshot = hub.snapshot(repository)
    if offered := gguf_names.variants(snapshot.files):
        files = gguf_names.choose(offered, quant, repository).files
        folder = snapshot.download(files)
        return [folder / file for file in files]

    from kvmesh_cli.provision import convert

    _require_checkpoint(repository, snapshot.files)
    quant = _converted_quant(repository, quant)
    folder = snapshot.download([file for file in checkpoint.DESCRIPTIONS if file in snapshot.files])
    with _converting(repository):
        convert.check(folder)  # before gigabytes are downloaded for nothing
        weights = checkpoint.weight_files(folder)
    snapshot.download(weights)
    return [_converted(folder, name, quant)]


def _require_checkpoint(source: str, files: Sequence[str]) -> None:
    if checkpoint.WEIGHTS not in files and checkpoint.INDEX not in files:
        raise SetupError(f"{source} holds neither a GGUF model nor {checkpoint.WEIGHTS}")
    if checkpoint.CONFIG not in files:
        raise SetupError(f"{source} holds safetensors, but no {checkpoint.CONFIG} that describes them")


def _converted_quant(source: str, quant: str | None) -> str:
    chosen = quant.upper() if quant else CONVERTED_QUANTS[0]
    if chosen not in CONVERTED_QUANTS:
        raise SetupError(
            f"{source} has no GGUF, and kvmesh converts safetensors to {' or '.join(CONVERTED_QUANTS)}, not to {quant}"
        )
    return chosen


def _converted(folder: Path, name: str, quant: str) -> Path:
    """The GGUF for a folder of safetensors, written unless these very files were converted before."""
    with _converting(name):
        sources = [folder / file for file in (*checkpoint.DESCRIPTIONS, *checkpoint.weight_files(folder))]
    stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in (file.stat() for file in sources if file.exists())]
    entry = cache.folder("models") / f"{name}-{quant}-{cache.key(folder.resolve())}"
    target = entry / f"{name}-{quant}-{cache.key(stamps, CONVERTER_VERSION)}.gguf"
    if os.access(target, os.R_OK):
        return target
    with cache.writing(entry):
        if not target.exists():
            from kvmesh_cli.provision import convert

            entry.mkdir(exist_ok=True)
            for outdated in entry.iterdir():
                outdated.unlink()
            draft = target.with_suffix(".partial")
            try:
                with _converting(name):
                    convert.write_gguf(folder, draft, name=name, quant=quant)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    return target


@contextmanager
def _converting(source: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"cannot convert {source}: {error}. Give a GGUF of this model instead.") from error
