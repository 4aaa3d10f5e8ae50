"""Turns what the user wrote after --model into a folder of safetensors on this machine."""

import sys
from pathlib import Path

from kvmesh.errors import SetupError
from kvmesh_cli.provision import checkpoint, models
from kvmesh_engine.families import family_of


def resolve(spec: str | None) -> tuple[Path, list[Path]]:
    """The folder and its weights, for a folder or a Hugging Face `OWNER/NAME`, which is downloaded."""
    spec = (spec or "").strip() or models.DEMO_MODEL
    folder = models.local(spec)
    if folder.is_file() and folder.suffix in (".safetensors", ".json"):
        folder = folder.parent
    if folder.is_dir():
        _check(spec, [file.name for file in folder.iterdir()])
        return folder, [folder / file for file in _weight_files(spec, folder)]
    if folder.exists() or not models.REPOSITORY.fullmatch(spec):
        raise SetupError(f"the model {spec} is neither a folder of safetensors nor OWNER/NAME on Hugging Face")

    from kvmesh_cli.provision import hub

    print(f"Fetching {spec} from Hugging Face", file=sys.stderr)
    snapshot = hub.snapshot(spec)
    _check(spec, list(snapshot.files))
    folder = snapshot.download([file for file in checkpoint.DESCRIPTIONS if file in snapshot.files])
    files = _weight_files(spec, folder)
    snapshot.download(files)
    return folder, [folder / file for file in files]


def _check(spec: str, files: list[str]) -> None:
    if checkpoint.CONFIG not in files or not {checkpoint.WEIGHTS, checkpoint.INDEX} & set(files):
        raise SetupError(f"the model {spec} needs {checkpoint.CONFIG}, and {checkpoint.WEIGHTS} or {checkpoint.INDEX}")


def _weight_files(spec: str, folder: Path) -> list[str]:
    try:
        # Before gigabytes are downloaded for nothing.
        family_of(checkpoint.read_json(folder / checkpoint.CONFIG, dict[str, object]))
        return checkpoint.weight_files(folder)
    except SetupError as error:
        raise SetupError(f"cannot run the model {spec}: {error}") from error
