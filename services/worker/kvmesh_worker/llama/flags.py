"""llama-server's command line: what the worker sets, what it refuses from the user, and how to read the rest."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from kvmesh.errors import SetupError


@dataclass(frozen=True)
class Option:
    flags: tuple[str, ...]
    variable: str = ""


def _option(flags: str, variable: str = "") -> Option:
    return Option(tuple(flags.split()), variable and f"LLAMA_ARG_{variable}")


CONTEXT = _option("-c --ctx-size", "CTX_SIZE")
SLOTS = _option("-np --parallel", "N_PARALLEL")
THREADS = _option("-t --threads", "THREADS")
KEY_TYPE = _option("-ctk --cache-type-k", "CACHE_TYPE_K")
VALUE_TYPE = _option("-ctv --cache-type-v", "CACHE_TYPE_V")
CHECKPOINTS = _option("-ctxcp --ctx-checkpoints --swa-checkpoints", "CTX_CHECKPOINTS")
MICRO_BATCH = _option("-ub --ubatch-size", "UBATCH")
BATCH = _option("-b --batch-size", "BATCH")
FLASH_ATTENTION = _option("-fa --flash-attn", "FLASH_ATTN")
FULL_WINDOW = _option("--swa-full", "SWA_FULL")
UNIFIED_KV = _option("-kvu --kv-unified", "KV_UNIFIED")
SPLIT_KV = _option("-no-kvu --no-kv-unified", "NO_KV_UNIFIED")
GPU_LAYERS = _option("-ngl --n-gpu-layers --gpu-layers", "N_GPU_LAYERS")
DEVICES = _option("-dev --device", "DEVICE")
SPLIT_MODE = _option("-sm --split-mode", "SPLIT_MODE")
TENSOR_SPLIT = _option("-ts --tensor-split", "TENSOR_SPLIT")
MAIN_GPU = _option("-mg --main-gpu", "MAIN_GPU")
OVERRIDE_TENSOR = _option("-ot --override-tensor", "OVERRIDE_TENSOR")
CPU_EXPERTS = _option("-cmoe --cpu-moe", "CPU_MOE")
CPU_EXPERT_LAYERS = _option("-ncmoe --n-cpu-moe", "N_CPU_MOE")
CPU_DENSE_LAYERS = _option("-ncffn --n-cpu-ffn", "N_CPU_FFN")
KV_OFFLOAD = _option("-kvo --kv-offload", "KV_OFFLOAD")
NO_KV_OFFLOAD = _option("-nkvo --no-kv-offload", "NO_KV_OFFLOAD")
DRAFT_MODEL = _option("-md --model-draft --spec-draft-model", "SPEC_DRAFT_MODEL")
SPECULATION = _option("--spec-type", "SPEC_TYPE")
PROJECTOR = _option("-mm --mmproj", "MMPROJ")
PROJECTOR_OFFLOAD = _option("--mmproj-offload", "MMPROJ_OFFLOAD")
NO_PROJECTOR_OFFLOAD = _option("--no-mmproj-offload", "NO_MMPROJ_OFFLOAD")
HOST = _option("--host", "HOST")
API_KEY = Option(("--api-key",), "LLAMA_API_KEY")
API_KEY_FILE = _option("--api-key-file", "API_KEY_FILE")
SLOT_SAVE_PATH = _option("--slot-save-path", "SLOT_SAVE_PATH")
CACHE_RAM = _option("-cram --cache-ram", "CACHE_RAM")
PRESET = _option("--models-preset", "MODELS_PRESET")

# Options that change the rows which the same tokens get. Together with their values they are part of the namespace.
STATE_OPTIONS = (
    _option("--rope-scaling", "ROPE_SCALING_TYPE"),
    _option("--rope-scale", "ROPE_SCALE"),
    _option("--rope-freq-base", "ROPE_FREQ_BASE"),
    _option("--rope-freq-scale", "ROPE_FREQ_SCALE"),
    _option("--yarn-orig-ctx", "YARN_ORIG_CTX"),
    _option("--yarn-ext-factor", "YARN_EXT_FACTOR"),
    _option("--yarn-attn-factor", "YARN_ATTN_FACTOR"),
    _option("--yarn-beta-slow", "YARN_BETA_SLOW"),
    _option("--yarn-beta-fast", "YARN_BETA_FAST"),
    _option("--override-kv"),
    _option("--control-vector-layer-range"),
    _option("--lora-init-without-apply"),
)
# The same, with values that name files: FILE or FILE:SCALE, separated by commas.
STATE_FILE_OPTIONS = tuple(map(_option, ("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled")))

_PRIVATE = "the engine is private to its worker"
_MODEL = "the worker must know which weights it runs; use kvmesh's --model"
_SHIFT = "shifted KV differs from computed KV, and the store would spread it"
_RESERVED = {
    HOST: f"{_PRIVATE}; use kvmesh's --host",
    _option("--port", "PORT"): f"{_PRIVATE}; use kvmesh's --port",
    _option("--api-prefix", "API_PREFIX"): _PRIVATE,
    API_KEY: f"{_PRIVATE}, so its key would protect nothing",
    API_KEY_FILE: f"{_PRIVATE}, so its key would protect nothing",
    _option("--ssl-key-file", "SSL_KEY_FILE"): f"{_PRIVATE}; use kvmesh's --tls-key",
    _option("--ssl-cert-file", "SSL_CERT_FILE"): f"{_PRIVATE}; use kvmesh's --tls-cert",
    SLOT_SAVE_PATH: "the worker stages slot files itself; use --data-dir",
    CACHE_RAM: "the RAM cache swaps slots unseen, and the chunk store replaces it",
    _option("--cache-idle-slots", "CACHE_IDLE_SLOTS"): "it clears idle slots, also ones that were just restored",
    _option("--sleep-idle-seconds", "SLEEP_IDLE_SECONDS"): "a sleeping engine loses its slots unseen",
    _option("--context-shift", "CONTEXT_SHIFT"): _SHIFT,
    _option("--cache-reuse", "CACHE_REUSE"): _SHIFT,
    _option("--no-slots", "ENDPOINT_SLOTS"): "the worker asks /slots whether a cancelled request has stopped",
    _option("-m --model", "MODEL"): _MODEL,
    _option("-mu --model-url", "MODEL_URL"): _MODEL,
    _option("-hf -hfr --hf-repo", "HF_REPO"): _MODEL,
    _option("-hff --hf-file", "HF_FILE"): _MODEL,
    _option("-dr --docker-repo", "DOCKER_REPO"): _MODEL,
    _option("--models-dir", "MODELS_DIR"): _MODEL,
    PRESET: _MODEL,
}
_FLAG = re.compile(r"--?[a-z]", re.I)


def _flag_name(word: str) -> str:
    name = word.partition("=")[0]
    # llama-server reads underscores in long flags as dashes.
    return name.replace("_", "-") if name.startswith("--") else name


class UserFlags:
    """What the user wants from llama-server: the words after `--`, and the environment."""

    def __init__(self, words: Sequence[str], environment: Mapping[str, str], *, standalone: bool = False) -> None:
        """No flag is reserved on a `standalone` engine, which runs without a worker."""
        reserved = {} if standalone else _RESERVED
        self.words = tuple(part for word in words for part in (word.split("=", 1) if _FLAG.match(word) else [word]))
        for word in self.words:
            for option, reason in reserved.items():
                if _flag_name(word) in option.flags:
                    raise SetupError(f"the engine flag {_flag_name(word)} is reserved: {reason}")
        dropped = {
            name for option in reserved for name in (option.variable, option.variable.replace("ARG_", "ARG_NO_"))
        }
        self.environment = {
            name: value for name, value in environment.items() if name not in dropped and not name.startswith("KVMESH_")
        }

    def occurrences(self, option: Option) -> Iterator[tuple[str, ...]]:
        """The values of each use, in the order in which llama-server applies them."""
        if option.variable in self.environment:
            yield (self.environment[option.variable],)
        for at, word in enumerate(self.words):
            if _flag_name(word) in option.flags:
                yield tuple(takewhile(lambda value: not _FLAG.match(value), self.words[at + 1 :]))

    def on_command_line(self, option: Option) -> bool:
        return any(_flag_name(word) in option.flags for word in self.words)

    def value(self, option: Option) -> str | None:
        values = [value for occurrence in self.occurrences(option) for value in occurrence]
        return values[-1] if values else None

    def switch(self, on: Option, off: Option | None = None, *, default: bool = False) -> bool:
        """A flag without a value. The last use decides, and without one the environment does."""
        for name in map(_flag_name, reversed(self.words)):
            if name in on.flags or (off and name in off.flags):
                return name in on.flags
        if off and self.environment.get(off.variable):
            return False
        value = self.environment.get(on.variable, "").lower()
        return value in ("on", "enabled", "true", "1") or (default and value not in ("off", "disabled", "false", "0"))

    def number(self, option: Option) -> int | None:
        value = self.value(option)
        try:
            return None if value is None else int(value)
        except ValueError:
            raise SetupError(f"the engine flag {option.flags[-1]} needs a whole number, not {value!r}") from None


@dataclass(frozen=True)
class Launch:
    program: Path
    model: Path
    alias: str
    slots: int
    context: int
    threads: int
    user: UserFlags
    # How many checkpoints of its own the engine may keep for each slot, where that is safe.
    checkpoints: int = 3

    def command(self, socket: Path, slot_dir: Path, *, checkpoints: bool) -> list[str]:
        """The user's flags come after ours, so they win. What we depend on is stated, over any config file."""
        words = (
            *(self.program, "--model", self.model, "--alias", self.alias, "--threads", self.threads),
            *("--parallel", self.slots, "--ctx-size", self.slots * self.context, "--no-kv-unified"),
            *("--host", socket, "--slot-save-path", slot_dir, "--slots"),
            *("--cache-ram", 0, "--no-cache-idle-slots", "--no-context-shift", "--cache-reuse", 0),
            *(("--ctx-checkpoints", self.checkpoints) if checkpoints and self.user.number(CHECKPOINTS) is None else ()),
            *self.user.words,
            *(() if checkpoints else ("--ctx-checkpoints", 0)),
        )
        return [str(word) for word in words]
