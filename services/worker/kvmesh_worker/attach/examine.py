"""Finds out what can be done with a server's state, and names it, without costing any client its conversation."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import msgspec

from kvmesh.errors import ApiError, SetupError
from kvmesh.prefix import Name, digest, scoped
from kvmesh.trust import is_loopback
from kvmesh_worker.archive import Archive
from kvmesh_worker.attach.remote import TAG_FIELD, Front, RemoteApi
from kvmesh_worker.attach.shared_server import SharedServer, Sight, expendability, last_task, run_marks
from kvmesh_worker.engine import EngineDown, EngineFacts, StateRefused, Usage
from kvmesh_worker.llama import identity
from kvmesh_worker.llama.probe import FIRST_SAFE_FORMAT, Probe, compute_probe, probe_tokens, run_probe
from kvmesh_worker.llama.replies import Json
from kvmesh_worker.sizing.gguf_header import GgufHeader, read_header, shard_paths
from kvmesh_worker.slot_file.layout import Layout
from kvmesh_worker.snapshots import FILES
from kvmesh_worker.staging import Staging

# One server repeats its log-probabilities more closely than this, and the least change of weights or settings does not.
_ROUNDING = 0.01
# A guess, until the first request has been measured.
_UNPROBED = Probe(Usage(0, 64, 0.1))
_ROUTING = "Requests are only routed, and no state is saved, because"


@dataclass(frozen=True)
class _Findings:
    probe: Probe
    advice: str
    # The likeliest tokens after the probe's prompt, with their log-probabilities.
    answer: bytes = b""
    snapshots: bool = False


async def _answer(api: RemoteApi, slot: int) -> bytes:
    body = {"prompt": (await probe_tokens(api)).ids(), "n_predict": 1, "n_probs": 10, "cache_prompt": False}
    # A token that ends inside a character comes without probabilities. They are those before the grammar applies.
    reply = await api.call("/completion", {**body, "id_slot": slot, "grammar": 'root ::= "a"'})
    tops = [top for token in reply.get("completion_probabilities", []) for top in token["top_logprobs"]]
    return msgspec.json.encode({top["id"]: top["logprob"] for top in tops})


def _same_answer(first: bytes, second: bytes) -> bool:
    with suppress(msgspec.DecodeError):
        one, other = (msgspec.json.decode(each, type=dict[int, float]) for each in (first, second))
        differences = [abs(one[token] - other[token]) for token in one.keys() & other.keys()]
        return len(differences) > len(one) // 2 and max(differences) < _ROUNDING
    return False


@asynccontextmanager
async def borrowed_slot(api: RemoteApi, staging: Staging, slots: list[Json]) -> AsyncIterator[tuple[int, bool]]:
    """A slot whose content is put back afterwards, and whether its file showed in our slot folder.

    Raises StateRefused if the server cannot save.
    """
    slot, folder = min(slots, key=expendability)["id"], api.target.slot_dir
    kept = (folder or Path()) / f"{staging.prefix}kept.bin"
    before = await api.slot_action(slot, "save", kept)
    if not before["n_written"]:
        raise StateRefused("the server cannot write there")
    try:
        yield slot, bool(folder and kept.exists())
    finally:
        with suppress(StateRefused):
            await api.slot_action(slot, "restore" if before["n_saved"] else "erase", kept)
        if folder:
            with suppress(OSError):
                kept.unlink()


async def _try_state(api: RemoteApi, staging: Staging, slots: list[Json]) -> _Findings:
    if not slots:
        return _Findings(_UNPROBED, f"{_ROUTING} the server hides its slots: start it without --no-slots.")
    try:
        async with borrowed_slot(api, staging, slots) as (slot, reachable):
            probe = await run_probe(api, staging, slot) if reachable else await compute_probe(api, slot)
            answer = await _answer(api, slot)
            if probe.layout:
                return _Findings(probe, "State is kept in the chunk store.", answer)
            size = (await api.slot_action(slot, "save", Path(f"{staging.prefix}probe.bin")))["n_written"]
    except StateRefused as error:
        remedy = "--no-mmproj" if "multimodal" in str(error) else "--slot-save-path DIR, and give kvmesh --slot-dir DIR"
        return _Findings(_UNPROBED, f"{_ROUTING} the server does not save slots: start it with {remedy}.")
    except ApiError:
        return _Findings(_UNPROBED, f"{_ROUTING} the model completes no prompt.")
    remedy = "give that folder as --slot-dir to get the chunk store"
    if api.target.slot_dir:
        remedy = f"--slot-dir {api.target.slot_dir} must be its --slot-save-path, and both must run as one user"
    advice = f"Up to {FILES} whole snapshots are kept in the server's slot folder, which kvmesh cannot reach: {remedy}."
    return _Findings(replace(probe, layout=Layout(0), file_bytes=size), advice, answer, snapshots=True)


def _weights(url: str, files: list[Path], known: identity.FileFacts) -> tuple[GgufHeader | None, list[str]]:
    """The header and hashes of the model and its adapters, if the server's paths mean the same files here."""
    if is_loopback(httpx.URL(url).host) and all(file.is_absolute() for file in files):
        with suppress(OSError, SetupError):
            return read_header(files[0]), [known.content_hash(file) for file in (*shard_paths(files[0]), *files[1:])]
    return None, []


def _namespace(described: list[object], cuttable: bool, found: _Findings, folder: Path) -> Name:
    """The server's flags are unknown, so this is never a private engine's namespace, and the probe decides."""
    name = bytes([not cuttable]) + digest(b"attached llama.cpp", msgspec.json.encode(described))[1:]
    if not found.probe.layout:
        return name
    name = identity.namespace(name, found.probe.sketch, folder)
    return identity.namespace(scoped(name, b"answer", b""), found.answer, folder, _same_answer)


async def examine(api: RemoteApi, archive: Archive, known: identity.FileFacts) -> SharedServer:
    """Raises EngineDown or ApiError."""
    if not (props := await api.props()):
        raise EngineDown("the model was unloaded")
    target, adapters, slots = api.target, await api.listing("/lora-adapters"), []
    marks, settings = run_marks(props), props["default_generation_settings"]
    with suppress(ApiError):
        slots = await api.listing("/slots")
    files = [Path(props["model_path"]), *(Path(adapter["path"]) for adapter in adapters)]
    header, hashes = await asyncio.to_thread(_weights, target.url, files, known)
    found = await _try_state(api, archive.staging, slots)
    probe, layout, advice = found.probe, found.probe.layout, found.advice

    described: list[object] = [hashes, [adapter["scale"] for adapter in adapters]]
    if layout and not layout.opaque:
        sections = [part for part in (layout.full, layout.window) if part]
        described += [[([(p.ggml_type, p.row_bytes) for p in part.planes], part.rotation) for part in sections]]
        described += [layout.recurrent_bytes]
    else:
        sections = []
        described += [layout and layout.version, props.get("build_info"), props["total_slots"], probe.file_bytes]
    if not header or header.has_tensor("rope_factors_long.weight"):
        described.append(settings["n_ctx"])
    if not header or found.snapshots or not layout:
        # The staging prefix is this worker's alone, so no peer has such a namespace.
        meta = (await api.call("/v1/models"))["data"][0].get("meta") if target.front != Front.ROUTER else None
        described += [archive.staging.prefix, target.url, list(map(str, files)), meta]
    if layout and not header:
        advice += f" It stays with this worker, since {files[0]} cannot be read here."
    plain = bool(header and not identity.has_fixed_state(header))
    cuttable = plain if found.snapshots else not layout or layout.rewinds
    namespace = _namespace(described, cuttable, found, archive.store.folder)

    safe = probe.version >= FIRST_SAFE_FORMAT
    recurrent = bool(layout and (layout.recurrent_bytes or layout.opaque) and not cuttable)
    facts = EngineFacts(
        pid=0,
        model=target.alias or (props.get("model_alias") if target.front == Front.DIRECT else None) or target.model,
        slots=min(props["total_slots"], target.slots or props["total_slots"]),
        context=settings["n_ctx"],
        namespace=namespace,
        # Flags that we cannot see change the rendering, so no other worker's is taken.
        renderer=digest(archive.staging.prefix.encode(), msgspec.json.encode(marks)),
        layout=layout,
        header_tokens=probe.header_tokens,
        survives_repeats=safe or not recurrent,
        sets_marks=not cuttable and probe.has_marks,
        saves_marks=probe.has_marks,
        probe=probe.usage,
        probe_bytes=probe.file_bytes,
        sketch=probe.sketch,
        turn_mark=probe.turn_mark,
        shared=True,
        clears_idle=props["total_slots"] > 1 and all(section.streams == 1 for section in sections),
        swappable=target.front != Front.DIRECT,
        snapshots=found.snapshots,
        advice=advice,
    )
    used_before = any(last_task(slot) >= 0 for slot in slots)
    return SharedServer(
        facts=facts,
        api=api,
        media_marker=props.get("media_marker", "<__media__>"),
        cancels_only_streams=not safe,
        sight=Sight(marks, adapters, await api.listing("/slots") if slots else [], others_came=used_before),
        staging=archive.staging,
        learning_rate=settings["params"].get(TAG_FIELD, 0.1),
        keeps_checkpoints=not (safe or cuttable),
    )
