"""Which models the engine runs. Needs no torch, so that it can be asked before a download."""

from collections.abc import Mapping

from kvmesh.errors import SetupError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def family_of(config: Mapping[str, object]) -> str:
    """`config` is a config.json."""
    if (family := config.get("model_type")) not in FAMILIES:
        raise SetupError(f"its model_type is {family!r}, and this engine runs {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise SetupError("it is quantized (as by ExLlamaV2, GPTQ or AWQ), and this engine needs plain weights")
    return str(family)
