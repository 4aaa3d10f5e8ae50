"""Where weights live and where they compute, for the engine and the Python API alike."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal, Self, get_args

import msgspec

from kvmesh.errors import SetupError
from kvmesh.sizes import read_size

DISK = "disk"
Mode = Literal["auto", "layer", "full"]


_SWITCHES = {"yes": "true", "on": "true", "no": "false", "off": "false"}


@dataclass(frozen=True)
class StreamConfig:
    enabled: bool = True
    weights_device: str | None = None
    """`disk`, `cpu` or `cuda:N`. By default the weights stay where they are."""
    compute_device: str = "cpu"
    fallback_device: str | None = "cpu"
    memory_budget: int | str | None = None
    """For weights on the compute device, in bytes or as "500MB". By default, what fits."""
    mode: Mode = "auto"
    """How many layers stay resident: as many as the budget allows, none, or all."""
    prefetch: bool = True
    retries: int = 1
    verify_devices: bool = True
    max_seq_len: int | None = None

    def __post_init__(self) -> None:
        fallback = str(self.fallback_device).strip().lower()
        cleaned = {
            "weights_device": _device("weights", self.weights_device, DISK) if self.weights_device else None,
            "compute_device": _device("compute", self.compute_device),
            "fallback_device": None if fallback == "none" else _device("fallback", fallback, "none"),
            "mode": self.mode.strip().lower(),
        }
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)
        if self.mode not in get_args(Mode):
            raise SetupError(f"the mode {self.mode!r} is none of {', '.join(get_args(Mode))}")
        if self.retries < 0 or (self.max_seq_len is not None and self.max_seq_len < 1):
            raise SetupError("retries cannot be negative, and max_seq_len must be positive")
        object.__setattr__(self, "memory_budget", self.budget)

    @property
    def budget(self) -> int | None:
        if not isinstance(self.memory_budget, str):
            return None if self.memory_budget is None else int(self.memory_budget)
        try:
            return read_size(self.memory_budget)
        except ValueError as error:
            raise SetupError(f"the memory budget {error}") from None

    @classmethod
    def from_env(cls, environment: Mapping[str, str] = os.environ) -> Self:
        """Each field from KVMESH_<NAME>."""
        given = {}
        for field in fields(cls):
            variable = f"KVMESH_{field.name.upper()}"
            if text := environment.get(variable, "").strip().lower():
                try:
                    value = _SWITCHES.get(text, text) if field.type is bool else text
                    given[field.name] = msgspec.convert(value, field.type, strict=False)
                except msgspec.ValidationError as error:
                    raise SetupError(f"{variable} cannot be {text!r}: {error}") from None
        return cls(**given)


def _device(role: str, given: object, *others: str) -> str:
    name = re.sub(r"\s", "", str(given).lower())
    if name in others or re.fullmatch(r"(cpu|cuda)(:(0|[1-9]\d?))?", name):
        return "cuda:0" if name == "cuda" else name
    raise SetupError(f"the {role} device {given!r} is none of {', '.join([*others, 'cpu', 'cuda:N'])}")
