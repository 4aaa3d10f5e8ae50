"""Starts a private llama-server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from kvmesh.child import Child
from kvmesh.errors import ApiError, SetupError
from kvmesh.prefix import digest, rewinds
from kvmesh_worker.archive import Archive
from kvmesh_worker.engine import Engine, EngineDown, EngineFacts
from kvmesh_worker.llama import flags, identity
from kvmesh_worker.llama.adapter import PrivateServer
from kvmesh_worker.llama.api import Api
from kvmesh_worker.llama.probe import FIRST_SAFE_FORMAT, Probe, run_probe
from kvmesh_worker.llama.replies import Json
from kvmesh_worker.sizing.gguf_header import read_header


@asynccontextmanager
async def run_llama_server(
    launch: flags.Launch, slot_dir: Path, archive: Archive, known: identity.FileFacts
) -> AsyncIterator[Engine]:
    """Raises SetupError, with the engine's last words, if it cannot start."""
    while True:
        checkpoints = int(known.recall("slot-format", launch.program) or 0) >= FIRST_SAFE_FORMAT
        program, files = identity.signature(launch.program), identity.state_files(launch)
        signatures = list(map(identity.signature, files))
        async with _process(launch, slot_dir, checkpoints) as (process, api):
            hashes = [await asyncio.to_thread(known.content_hash, file) for file in files]
            try:
                props = await _loaded(process, api)
                probe = await run_probe(api, archive.staging)
                adapters = msgspec.json.decode(await api.read("/lora-adapters"))
            except (EngineDown, ApiError) as error:
                await process.stop(grace=1)
                raise SetupError(f"llama-server cannot start: {error}\n{process.last_output()}") from error
            known.remember("slot-format", launch.program, program, str(probe.version))
            safe = probe.version >= FIRST_SAFE_FORMAT
            if not safe and launch.user.number(flags.CHECKPOINTS):
                raise SetupError(
                    "the engine flag --ctx-checkpoints is reserved on this llama-server: "
                    "a stale checkpoint can load another conversation's state"
                )
            # Plain attention needs no checkpoints, so it is not worth loading the model again to get them.
            settled = checkpoints == safe or (safe and probe.layout and probe.layout.rewinds)
            if settled and signatures == list(map(identity.signature, files)):
                facts = _facts(launch, process.pid, props, probe, hashes, archive.store.folder)
                marker = props.get("media_marker", "<__media__>")
                yield PrivateServer(
                    facts,
                    api,
                    marker,
                    not safe,
                    set() if adapters else None,
                    process=process,
                    full_folder=probe.full_folder,
                )
                return


@asynccontextmanager
async def _process(launch: flags.Launch, slot_dir: Path, checkpoints: bool) -> AsyncIterator[tuple[Child, Api]]:
    socket = slot_dir / "engine.sock"
    socket.unlink(missing_ok=True)
    command = launch.command(socket, slot_dir, checkpoints=checkpoints)
    process, api = await Child.start(command, env=launch.user.environment, capture=True), Api.at_socket(socket)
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


def _facts(launch: flags.Launch, pid: int, props: Json, probe: Probe, hashes: list[str], folder: Path) -> EngineFacts:
    header, layout, safe = read_header(launch.model), probe.layout, probe.version >= FIRST_SAFE_FORMAT
    namespace = identity.namespace(identity.identity(launch, hashes, header, layout, props), probe.sketch, folder)
    rendering = [props.get("chat_template"), *identity.engine_settings(launch, props)]
    recurrent = identity.is_recurrent(header) or bool(layout and (layout.recurrent_bytes or layout.opaque))
    # A file that we cannot read does not show them, but the engine has checkpoints unless told otherwise.
    unseen_marks = safe and bool(layout and layout.opaque) and launch.user.number(flags.CHECKPOINTS) != 0
    return EngineFacts(
        pid=pid,
        model=props.get("model_alias") or launch.alias,
        slots=props["total_slots"],
        context=props["default_generation_settings"]["n_ctx"],
        namespace=namespace,
        renderer=digest(namespace, msgspec.json.encode(rendering)),
        layout=layout,
        header_tokens=probe.header_tokens,
        # b9222 aborts when it has to take a token back from recurrent state.
        survives_repeats=safe or not recurrent,
        sets_marks=not rewinds(namespace) and (probe.has_marks or unseen_marks),
        saves_marks=probe.has_marks,
        probe=probe.usage,
        probe_bytes=probe.file_bytes,
        sketch=probe.sketch,
        turn_mark=probe.turn_mark,
    )
