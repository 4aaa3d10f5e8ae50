"""Which files make up a model in the layout of the transformers library."""

from pathlib import Path

import msgspec

from kvmesh.errors import SetupError

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
GENERATION = "generation_config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
# Everything but the weights that a conversion reads, where it exists.
DESCRIPTIONS = (
    CONFIG,
    TOKENIZER,
    GENERATION,
    INDEX,
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_json[T](path: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except FileNotFoundError as error:
        raise SetupError(f"it has no {path.name}") from error
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"its {path.name} cannot be read: {error}") from error


def weight_files(folder: Path) -> list[str]:
    if (folder / INDEX).exists():
        return sorted(set(read_json(folder / INDEX, _Index).weight_map.values()))
    return [WEIGHTS]
