"""Starts a private llama-server and finds out, by a probe save, what its state looks like."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import structlog

from kvmesh.child import Child
from kvmesh.errors import ApiError, SetupError
from kvmesh.prefix import Tokens, digest
from kvmesh_worker import slot_file
from kvmesh_worker.engine import Engine, EngineDown, EngineFacts, StateRefused, Usage
from kvmesh_worker.llama import flags, identity
from kvmesh_worker.llama.adapter import LlamaServer
from kvmesh_worker.llama.api import Api
from kvmesh_worker.llama.replies import Json
from kvmesh_worker.sizing.gguf_header import read_header
from kvmesh_worker.staging import Staging

log = structlog.get_logger()

# Enough for the engine's batched kernels, so that the probe also gives a first prefill rate.
_PROBE_TOKENS = 64
_PROBE_FILE_BYTES = 1 << 20
_FIRST_SAFE_CHECKPOINT_FORMAT = 4


@dataclass(frozen=True)
class _Probe:
    usage: Usage
    # 0 if the engine would not save.
    version: int
    layout: slot_file.Layout | None


@asynccontextmanager
async def run_llama_server(
    launch: flags.Launch, slot_dir: Path, staging: Staging, known: identity.FileFacts
) -> AsyncIterator[Engine]:
    """Raises SetupError, with the engine's last words, if it cannot start."""
    while True:
        # In format 2 a restore keeps the slot's old checkpoints, which can load another conversation's state.
        checkpoints = int(known.recall("slot-format", launch.program) or 0) >= _FIRST_SAFE_CHECKPOINT_FORMAT
        program, files = identity.signature(launch.program), identity.state_files(launch)
        signatures = list(map(identity.signature, files))
        async with _process(launch, slot_dir, checkpoints) as (process, api):
            hashes = [await asyncio.to_thread(known.content_hash, file) for file in files]
            try:
                props = await _loaded(process, api)
                probe = await _probe(api, staging, props["default_generation_settings"]["n_ctx"])
            except (EngineDown, ApiError) as error:
                await process.stop(grace=1)
                raise SetupError(f"llama-server cannot start: {error}\n{process.last_output()}") from error
            known.remember("slot-format", launch.program, program, str(probe.version))
            safe = probe.version >= _FIRST_SAFE_CHECKPOINT_FORMAT
            if not safe and launch.user.number(flags.CHECKPOINTS):
                raise SetupError(
                    "the engine flag --ctx-checkpoints is reserved on this llama-server: "
                    "a stale checkpoint can load another conversation's state"
                )
            # Plain attention needs no checkpoints, so it is not worth loading the model again to get them.
            settled = checkpoints == safe or (safe and probe.layout is not None)
            if settled and signatures == list(map(identity.signature, files)):
                facts = _facts(launch, process, props, probe, hashes)
                yield LlamaServer(facts, api, process, props.get("media_marker", "<__media"), not safe)
                return


@asynccontextmanager
async def _process(launch: flags.Launch, slot_dir: Path, checkpoints: bool) -> AsyncIterator[tuple[Child, Api]]:
    socket = slot_dir / "engine.sock"
    socket.unlink(missing_ok=True)
    command = launch.command(socket, slot_dir, checkpoints=checkpoints)
    process, api = await Child.start(command, env=launch.user.environment, capture=True), Api(socket)
    try:
        yield process, api
    finally:
        await api.close()
        # It has nothing to write, and a busy or hung engine would sit out a longer grace period.
        await process.stop(grace=0.5)


async def _loaded(process: Child, api: Api) -> Json:
    while process.running:
        with suppress(EngineDown, ApiError):
            return await api.call("/props")
        await asyncio.sleep(0.02)
    raise EngineDown(f"it exited with status {await process.wait()}")


async def _probe(api: Api, staging: Staging, context: int) -> _Probe:
    text = await api.call("/tokenize", {"content": "One, two, three. " * _PROBE_TOKENS, "add_special": True})
    tokens = Tokens.of(text["tokens"])[: min(_PROBE_TOKENS, context // 2)]
    usage = await api.prefill(0, tokens, reuse=False)
    # A run of milliseconds is mostly noise, so a fast engine gets a few more.
    for _ in range(4 if usage.compute_seconds < 0.1 else 0):
        usage = min(usage, await api.prefill(0, tokens, reuse=False), key=lambda run: run.compute_seconds)
    version, layout = 0, None
    try:
        async with staging.blank(_PROBE_FILE_BYTES, recycle=False) as staged:
            await api.save(0, staged.path)
            with staged.path.open("rb") as file:
                version = slot_file.read_version(file.fileno())
                layout = slot_file.parse(file.fileno()).layout
    except (StateRefused, slot_file.UnknownLayout, OSError) as error:
        log.warning("this model is served without the chunk store", reason=str(error))
    return _Probe(usage, version, layout)


def _facts(launch: flags.Launch, process: Child, props: Json, probe: _Probe, hashes: list[str]) -> EngineFacts:
    context = props["default_generation_settings"]["n_ctx"]
    header = read_header(launch.model)
    namespace = identity.namespace(launch, hashes, header, probe.layout, context)
    recurrent = any(".ssm." in key or ".shortconv." in key for key in header.metadata)
    windowed = bool(header.number("attention.sliding_window")) and not recurrent
    variables = sorted(item for item in launch.user.environment.items() if item[0].startswith("LLAMA_"))
    rendering = [props.get("build_info"), props.get("chat_template"), launch.user.words, variables]
    return EngineFacts(
        pid=process.pid,
        model=props.get("model_alias") or launch.alias,
        slots=props["total_slots"],
        context=context,
        namespace=namespace,
        renderer=digest(namespace, msgspec.json.encode(rendering)),
        layout=probe.layout,
        # b9222 aborts when it has to take a token back from recurrent state.
        survives_repeats=probe.version >= 4 or probe.layout is not None or windowed,
        probe=probe.usage,
    )
