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
    _option("--host", "HOST"): f"{_PRIVATE}; use kvmesh's --host",
    _option("--port", "PORT"): f"{_PRIVATE}; use kvmesh's --port",
    _option("--api-prefix", "API_PREFIX"): _PRIVATE,
    Option(("--api-key",), "LLAMA_API_KEY"): f"{_PRIVATE}, so its key would protect nothing",
    _option("--api-key-file", "API_KEY_FILE"): f"{_PRIVATE}, so its key would protect nothing",
    _option("--ssl-key-file", "SSL_KEY_FILE"): f"{_PRIVATE}; use kvmesh's --tls-key",
    _option("--ssl-cert-file", "SSL_CERT_FILE"): f"{_PRIVATE}; use kvmesh's --tls-cert",
    _option("--slot-save-path", "SLOT_SAVE_PATH"): "the worker stages slot files itself; use --data-dir",
    _option("-cram --cache-ram", "CACHE_RAM"): "the RAM cache swaps slots unseen, and the chunk store replaces it",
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
    _option("--models-preset", "MODELS_PRESET"): _MODEL,
}


def _flag_name(word: str) -> str:
    name = word.partition("=")[0]
    # llama-server reads underscores in long flags as dashes.
    return name.replace("_", "-") if name.startswith("--") else name


class UserFlags:
    """What the user wants from llama-server: the words after `--`, and the environment."""

    def __init__(self, words: Sequence[str], environment: Mapping[str, str]) -> None:
        self.words = tuple(part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word]))
        for word in self.words:
            for option, reason in _RESERVED.items():
                if _flag_name(word) in option.flags:
                    raise SetupError(f"the engine flag {_flag_name(word)} is reserved: {reason}")
        dropped = {
            name for option in _RESERVED for name in (option.variable, option.variable.replace("ARG_", "ARG_NO_"))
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
                yield tuple(takewhile(lambda value: not re.match(r"--?[a-z]", value, re.I), self.words[at + 1 :]))

    def on_command_line(self, option: Option) -> bool:
        return any(_flag_name(word) in option.flags for word in self.words)

    def value(self, option: Option) -> str | None:
        values = [value for occurrence in self.occurrences(option) for value in occurrence]
        return values[-1] if values else None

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

    def command(self, socket: Path, slot_dir: Path, *, checkpoints: bool) -> list[str]:
        """The user's flags come after ours, so they win. What we depend on is stated, over any config file."""
        words = (
            *(self.program, "--model", self.model, "--alias", self.alias, "--threads", self.threads),
            *("--parallel", self.slots, "--ctx-size", self.slots * self.context, "--no-kv-unified"),
            *("--host", socket, "--slot-save-path", slot_dir, "--slots"),
            *("--cache-ram", 0, "--no-cache-idle-slots", "--no-context-shift", "--cache-reuse", 0),
            *self.user.words,
            *(() if checkpoints else ("--ctx-checkpoints", 0)),
        )
        return [str(word) for word in words]
