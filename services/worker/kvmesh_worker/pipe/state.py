"""A subprocess engine's state as an ordinary slot file: the worker writes the frame, and the engine its rows."""

import time
from pathlib import Path

from kvmesh.errors import SetupError
from kvmesh.prefix import Tokens
from kvmesh.tasks import in_thread
from kvmesh_worker.engine import StateRefused
from kvmesh_worker.pipe.commands import Commands
from kvmesh_worker.pipe.protocol import Features
from kvmesh_worker.slot_file import parse
from kvmesh_worker.slot_file.frame import Frame
from kvmesh_worker.slot_file.layout import Attention, Layout, Plane, SlotFile

# The store fills a slot with any stored prefix, and stops a prompt at any token to save it.
NEEDED_COMMANDS = ("prefill", "trim", "save", "restore")
_GGML_TYPES = {"f32": 0, "f16": 1, "bf16": 30}


def layout_of(features: Features) -> Layout | None:
    if not features.commands.issuperset(NEEDED_COMMANDS):
        return None
    if not (features.identity and features.planes) or len(features.planes) % 2:
        raise SetupError("an engine that saves must announce `identity`, and `planes` with each layer's K and V")
    planes = tuple(Plane(_GGML_TYPES[kind], size) for kind, size in features.planes)
    return Layout(2, Attention(streams=1, layers=len(planes) // 2, transposed=False, rotation=(), planes=planes))


def _write_frame(layout: Layout, tokens: Tokens, path: Path) -> tuple[int, ...]:
    frame = Frame(layout, tokens)
    assert frame.rows
    with path.open("r+b", buffering=0) as file:
        frame.write(file.fileno())
    return frame.rows.offsets


def _parse(path: Path) -> SlotFile:
    with path.open("rb", buffering=0) as file:
        return parse.parse(file.fileno())


async def save(commands: Commands, slot: int, layout: Layout, path: Path) -> float:
    started, tokens = time.perf_counter(), commands.held[slot].tokens
    if not tokens:
        raise StateRefused("the slot is empty")
    await commands.transfer("SAVE", slot, tokens, await in_thread(_write_frame, layout, tokens, path), path)
    return time.perf_counter() - started


async def restore(commands: Commands, slot: int, path: Path) -> float:
    started, parsed = time.perf_counter(), await in_thread(_parse, path)
    assert parsed.rows, "the file has this engine's layout"
    await commands.transfer("RESTORE", slot, parsed.tokens, parsed.rows.offsets, path)
    return time.perf_counter() - started
