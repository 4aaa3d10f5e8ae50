"""Flags for a llama-server that runs without kvmesh. Sizes of its RAM cache are in MiB. No I/O."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvmesh.errors import SetupError
from kvmesh_worker.llama import flags
from kvmesh_worker.sizing.machine import Machine
from kvmesh_worker.sizing.memory import conversation_bytes, host_peak
from kvmesh_worker.sizing.plan import Plan, Reason, Wishes

_DEFAULT_CONTEXT = 32_768
_ENGINE_CACHE = 8192
# Beyond one for each slot: one that is being swapped in, and room for the others to grow.
_SPARE_CONVERSATIONS = 1.5
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


@dataclass(frozen=True)
class Decision:
    """The value for a flag, or None to leave the flag out."""

    value: str | None
    reason: Reason


def user_flags(words: Sequence[str], environment: Mapping[str, str]) -> flags.UserFlags:
    """Launch variables become flags in front of the user's, so that those win."""
    get = environment.get
    settings = {
        "--cache-type-k": get("KV_TYPE_K") or get("KV_TYPE"),
        "--cache-type-v": get("KV_TYPE_V") or get("KV_TYPE"),
        "--n-gpu-layers": None if get("NGL") == "auto" else get("NGL"),
        "--split-mode": get("SPLIT_MODE"),
        "--host": get("HOST"),
    }
    ours = [word for flag, value in settings.items() if value for word in (flag, value)]
    return flags.UserFlags([*ours, *words], environment, standalone=True)


def wishes(user: flags.UserFlags, given: Wishes, trained: int) -> Wishes:
    """-c and CTX are the total of all slots."""

    def positive(option: flags.Option) -> int | None:
        return max(0, user.number(option) or 0) or None

    slots = (None if user.on_command_line(flags.SLOTS) else given.slots) or positive(flags.SLOTS) or 1
    threads = (None if user.on_command_line(flags.THREADS) else given.threads) or positive(flags.THREADS)
    if user.on_command_line(flags.CONTEXT):
        total = user.value(flags.CONTEXT) or ""
    else:
        total = str(given.context * slots if given.context else user.environment.get("CTX") or _DEFAULT_CONTEXT)
    if not total.isdecimal():
        raise SetupError(f"the context must be a number of tokens, or 0 for the model's own, not {total!r}")
    return Wishes(given.workers, slots, max(1, (int(total) or trained) // slots), threads)


def explain(plan: Plan) -> Plan:
    """The planner takes the defaults of `wishes` for the user's own values."""
    texts = {"slots": "as given, else 1", "context": f"as given, else CTX or {_DEFAULT_CONTEXT:,} shared by the slots"}
    return replace(plan, reasons=tuple(replace(each, text=texts.get(each.topic, each.text)) for each in plan.reasons))


def cache_ram(plan: Plan, machine: Machine, user: flags.UserFlags, supported: bool) -> Decision:
    def decide(value: int | None, text: str, *, warning: bool = False) -> Decision:
        return Decision(None if value is None else str(value), Reason("--cache-ram", text, warning))

    setting = user.environment.get("CACHE_RAM", "").strip()
    manual = setting.lower() not in ("", "auto")
    if manual and not re.fullmatch(r"-1|\d+", setting):
        return decide(None, f"CACHE_RAM={setting} is not auto, -1 or a number of MiB", warning=True)
    if not supported:
        return decide(None, "this llama-server lacks the flag", warning=manual)
    if user.on_command_line(flags.CACHE_RAM):
        return decide(None, "your own flag sets it")
    if user.value(flags.CACHE_RAM):
        return decide(None, "LLAMA_ARG_CACHE_RAM sets it" + ", so CACHE_RAM is ignored" * manual, warning=manual)
    if manual:
        return decide(int(setting), "as CACHE_RAM says")

    settings = plan.settings
    need = math.ceil((plan.slots + _SPARE_CONVERSATIONS) * conversation_bytes(settings, plan.context) / 2**20)
    left = max(0, machine.memory - host_peak(settings, plan.uses))
    ceiling = min((machine.total_memory >> 20) * 30 // 100, (left >> 20) // 2)
    figures = f"need {need} MiB, ceiling {ceiling} MiB"
    if ceiling < _ENGINE_CACHE:
        return decide(ceiling, f"the engine's default of {_ENGINE_CACHE} MiB could exhaust memory ({figures})")
    spills = settings.gpu_layers is None and plan.gpu_layers < len(settings.layer_bytes)
    if settings.gpus and (spills or not plan.fits):
        return decide(None, f"the model and its KV exceed VRAM, so the host's memory may be needed ({figures})")
    if min(need, ceiling) <= _ENGINE_CACHE:
        return decide(None, f"the engine's default of {_ENGINE_CACHE} MiB serves ({figures})")
    return decide(min(need, ceiling), figures)


def slot_save_path(plan: Plan, user: flags.UserFlags, supported: bool, folder: Path, cache: Decision) -> Decision:
    def refuse(text: str) -> Decision:
        return Decision(None, Reason("--slot-save-path", text))

    get = user.environment.get
    if not supported:
        return refuse("this llama-server lacks the flag")
    if user.on_command_line(flags.SLOT_SAVE_PATH):
        return refuse("your own flag sets it")
    # Container images listen everywhere unless they are told otherwise.
    host = (user.value(flags.HOST) or "0.0.0.0").strip("[]")
    if host not in _LOOPBACK and not (user.value(flags.API_KEY) or user.value(flags.API_KEY_FILE)):
        return refuse(f"anyone who reaches {host} could write files; give --api-key, or HOST=127.0.0.1")
    conflicts = {
        "a preset": user.value(flags.PRESET),
        "LLAMA_ARG_SLOT_SAVE_PATH": get(flags.SLOT_SAVE_PATH.variable),
        "speculative decoding": plan.settings.draft or user.value(flags.SPECULATION) not in (None, "none"),
        "SPLIT_MODE": get("SPLIT_MODE"),
        "weights or KV on the host": plan.settings.host_resident,
    }
    conflict = next((name for name, present in conflicts.items() if present), None)
    persist = get("SLOT_PERSIST", "").lower() in ("on", "1", "true", "yes")
    isolate = get("CACHE_ISOLATE", "").lower() != "off" and (cache.value or user.value(flags.CACHE_RAM)) != "0"
    refusal = f"SLOT_PERSIST is refused with {conflict}" if persist else "SLOT_PERSIST is not on"
    if persist and not conflict:
        return Decision(str(folder), Reason("--slot-save-path", "SLOT_PERSIST is on"))
    if isolate:
        return Decision(str(folder), Reason("--slot-save-path", f"lets slots be erased between users; {refusal}"))
    return refuse(f"cache isolation is off or there is no cache, and {refusal}")


def command(program: Path, model: Path, plan: Plan, user: flags.UserFlags, decisions: Sequence[Decision]) -> list[str]:
    sizes = ("--threads", plan.threads, "--parallel", plan.slots, "--ctx-size", plan.slots * plan.context)
    decided = (word for each in decisions if each.value is not None for word in (each.reason.topic, each.value))
    return [str(word) for word in (program, "--model", model, *sizes, *decided, *user.words)]
