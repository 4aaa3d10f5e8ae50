"""Turns what the user wrote after --tokenizer into a tokenizer.json on this machine."""

from pathlib import Path

from kvmesh.errors import SetupError
from kvmesh_cli.provision import checkpoint, models

_FILES = (*checkpoint.DESCRIPTIONS, "special_tokens_map.json")


def resolve(spec: str) -> Path:
    """For a file, a folder or a name on Hugging Face, tried in that order. Its settings lie beside it."""
    spec = spec.strip()
    path = models.local(spec)
    if path.is_file() and path.name != "tokenizer_config.json":
        return path
    if path.exists():
        if not (file := (path if path.is_dir() else path.parent) / checkpoint.TOKENIZER).is_file():
            raise SetupError(f"{file.parent} has no {checkpoint.TOKENIZER}")
        return file
    # Old repositories, such as gpt2, have no owner.
    if spec.endswith(".json") or not models.REPOSITORY.fullmatch(spec if "/" in spec else f"owner/{spec}"):
        raise SetupError(f"the tokenizer {path} does not exist")

    from kvmesh_cli.provision import hub

    snapshot = hub.snapshot(spec)
    others = [file for file in _FILES if file in snapshot.files and file != checkpoint.TOKENIZER]
    return snapshot.download([checkpoint.TOKENIZER, *others]) / checkpoint.TOKENIZER
