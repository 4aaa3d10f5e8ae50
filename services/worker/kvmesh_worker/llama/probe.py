"""Has a running llama-server compute and save a short fixed prompt, to learn what its state looks like."""

import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from kvmesh.errors import ApiError
from kvmesh.prefix import Tokens
from kvmesh.tasks import in_thread
from kvmesh_worker.engine import StateRefused, Usage
from kvmesh_worker.llama.api import Api
from kvmesh_worker.slot_file import parse, sketch
from kvmesh_worker.slot_file.layout import Layout, UnknownLayout
from kvmesh_worker.staging import Staging
from kvmesh_worker.template_habits import dropped_tokens, header_tokens

log = structlog.get_logger()

# Enough for the engine's batched kernels, so that the probe also gives a first prefill rate. Stored sketches were
# made of exactly these tokens.
TOKENS = 64
TEXT = "".join(f"Line {number}: the {word} is ready. " for number, word in enumerate(["cache", "river", "plan"] * 12))
_TOOL = {
    "type": "function",
    "function": {"name": "wait", "description": "Waits.", "parameters": {"type": "object", "properties": {}}},
}
_FILE_BYTES = 1 << 20
# The probe of a large model, with its checkpoints, fits in this.
_ROOM_BYTES = 1 << 30
# In earlier formats a restore keeps the slot's old checkpoints, which can load another conversation's state.
FIRST_SAFE_FORMAT = 4


@dataclass(frozen=True)
class Probe:
    usage: Usage
    header_tokens: int = 0
    # 0, and no layout, if the engine would not save.
    version: int = 0
    layout: Layout | None = None
    file_bytes: int = 0
    # How far before the prompt's end the file had a checkpoint of the engine's own; 0 if we can read none.
    last_mark: int = 0
    # The same, if a chat's next turn repeats the prompt up to there.
    turn_mark: int = 0
    sketch: bytes = b""
    # A folder that was all but full when the save failed.
    full_folder: Path | None = None

    @property
    def has_marks(self) -> bool:
        return self.last_mark > 0


async def probe_tokens(api: Api) -> Tokens:
    return (await api.tokenize(TEXT))[:TOKENS]


async def fastest(compute: Callable[[], Awaitable[Usage]]) -> Usage:
    usage = await compute()
    # A run of milliseconds is mostly noise, so a fast engine gets a few more.
    for _ in range(4 if usage.compute_seconds < 0.1 else 0):
        usage = min(usage, await compute(), key=lambda run: run.compute_seconds)
    return usage


async def compute_probe(api: Api, slot: int) -> Probe:
    """Overwrites the slot, and saves nothing."""
    tokens = await probe_tokens(api)
    usage = await fastest(lambda: api.prefill(slot, tokens, reuse=False))
    return Probe(usage, await header_tokens(api.render, rewinds=True))


async def run_probe(api: Api, staging: Staging, slot: int = 0) -> Probe:
    """Overwrites the slot."""
    tokens = await probe_tokens(api)
    try:
        probe = await compute_probe(api, slot)
    except ApiError:
        # A model for embeddings completes nothing, and has no state.
        return Probe(Usage(0, TOKENS, 0.1))
    folder = None
    try:
        async with staging.blank(_FILE_BYTES, recycle=False) as staged:
            folder = staged.path.resolve().parent
            await api.save(slot, staged.path)
            probe = await in_thread(examine, staged.path, tokens, probe)
        return probe if probe.layout and probe.layout.rewinds else await _with_turns(api, probe)
    except (StateRefused, UnknownLayout, OSError) as error:
        log.warning("this engine is served without the chunk store", reason=str(error))
        return replace(probe, full_folder=folder if folder and not has_room(folder) else None)


def has_room(folder: Path) -> bool:
    return shutil.disk_usage(folder).free >= _ROOM_BYTES


def examine(path: Path, tokens: Tokens, probe: Probe) -> Probe:
    with path.open("rb") as file:
        version = parse.read_version(file.fileno())
        probe = replace(probe, version=version, layout=Layout(version), file_bytes=path.stat().st_size)
        try:
            parsed = parse.parse(file.fileno())
            if parsed.tokens != tokens:
                raise UnknownLayout("its tokens are not those that were computed")
        except UnknownLayout as error:
            log.info("this engine's state is stored in whole files", reason=str(error))
            return probe
        last_mark = len(tokens) - parsed.states[-2].position if len(parsed.states) > 1 else 0
        return replace(probe, layout=parsed.layout, last_mark=last_mark, sketch=sketch.sketch(file.fileno(), parsed))


async def _with_turns(api: Api, probe: Probe) -> Probe:
    probe = replace(probe, header_tokens=await header_tokens(api.render, rewinds=False))
    with suppress(ApiError):
        dropped = max(await dropped_tokens(api.render), await dropped_tokens(api.render, tools=[_TOOL]))
        if probe.has_marks and dropped <= probe.last_mark:
            return replace(probe, turn_mark=probe.last_mark)
    return probe
