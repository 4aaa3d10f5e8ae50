"""One run of a llama-server that others use too, so that nothing in its slots can be taken for granted.

The worker's slots are claims on the server's. Where it is safe, the server places a request itself, and so reuses all
that it would have without us, its RAM cache included. A tag on the request shows afterwards where it ran.
"""

import asyncio
import random
import struct
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from kvmesh.errors import ApiError
from kvmesh.prefix import Tokens, rewinds
from kvmesh.tasks import in_thread, race
from kvmesh_worker.attach.remote import TAG_FIELD, RemoteApi, tag_of
from kvmesh_worker.engine import Emit, EngineDown, Request, SlotTaken, StateRefused, Usage
from kvmesh_worker.llama.adapter import LlamaServer
from kvmesh_worker.llama.identity import signature
from kvmesh_worker.llama.replies import Json
from kvmesh_worker.slot_file import parse
from kvmesh_worker.slot_file.layout import UnknownLayout
from kvmesh_worker.staging import Staging

POLL_SECONDS = 1
# What was seen of the slots this recently is enough to begin a save, which is checked again afterwards.
_FRESH_SECONDS = 0.05
# By then the server has tokenized a request and given it a slot.
_PLACING_SECONDS = 1
_NO_TOKEN = 1 << 30


def run_marks(props: Json) -> list[object]:
    """What changes with a restart or another model. The media marker is random in each process."""
    marks = [props.get(name) for name in ("media_marker", "model_path", "build_info", "total_slots")]
    with suppress(OSError):
        # Waking from sleep loads the file again.
        marks.append(signature(Path(props["model_path"])))
    return marks


def last_task(slot: Json) -> int:
    return int(slot.get("id_task", -1))


def expendability(slot: Json) -> tuple[bool, bool, int]:
    """Sorts the slot first whose loss would be felt least."""
    return slot["is_processing"], bool(slot.get("n_prompt_tokens", "id_task" in slot)), last_task(slot)


def _tag(value: float) -> float:
    """One of the next floats above a sampler's learning rate: too near to change a reply, and shown by `/slots`."""
    (bits,) = struct.unpack("<I", struct.pack("<f", value))
    return float(struct.unpack("<f", struct.pack("<I", bits + random.randrange(1, 1 << 16)))[0])


@dataclass(eq=False)
class _Claim:
    # The server's slot; None until it has been seen.
    place: int | None
    # The tag of the step that filled it; or after a restore, the slot's last task and the server's.
    tag: float | None = None
    task: int = -1
    newest_task: int = -1
    running: bool = False
    # The tags of our requests that began before this one ended.
    beside: set[float | None] = field(default_factory=set)

    def fits(self, slot: Json) -> bool:
        return tag_of(slot) == self.tag if self.tag else (slot["id"], last_task(slot)) == (self.place, self.task)


@dataclass
class Sight:
    """What was last seen of the server."""

    marks: list[object]
    adapters: list[Json]
    # Empty if the server has --no-slots.
    slots: list[Json]
    claims: dict[int, _Claim] = field(default_factory=dict)
    when: float = 0
    apart: bool = False
    # Whether a request that is not ours has been seen, and the last tags by which ours are known.
    others_came: bool = False
    tags: deque[float | None] = field(default_factory=lambda: deque(maxlen=1024))
    ending: str = ""
    ended: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(frozen=True, kw_only=True)
class SharedServer(LlamaServer):
    api: RemoteApi
    sight: Sight
    staging: Staging
    learning_rate: float
    # Whether a restore leaves the checkpoints of the slot's last conversation in place.
    keeps_checkpoints: bool

    def keep_apart(self) -> None:
        self.sight.apart = True

    @property
    def places_requests(self) -> bool:
        # b9222 reuses state across adapters, and restored state that does not rewind may only be extended.
        return not (self.sight.apart or self.sight.adapters) and rewinds(self.facts.namespace)

    @property
    def swaps_slots(self) -> bool:
        # After b9222 the RAM cache also serves pinned requests.
        return self.sight.apart and not self.cancels_only_streams

    def _end(self, reason: str) -> EngineDown:
        self.sight.ending = self.sight.ending or reason
        self.sight.ended.set()
        return EngineDown(reason)

    async def _same_run(self) -> None:
        if not (props := await self.api.props()):
            raise EngineDown("the model sleeps or was unloaded")
        if run_marks(props) != self.sight.marks:
            raise EngineDown("the server has restarted")

    async def _read_slots(self, *, wake: bool) -> list[Json]:
        sight = self.sight
        if not (wake and sight.slots):
            await self._same_run()
        if sight.adapters and await self.api.listing("/lora-adapters") != sight.adapters:
            raise EngineDown("the server's adapters have changed")
        if not sight.slots:
            return []
        slots = await self.api.listing("/slots")
        # One of our tags proves that this is the same run, and spares the request a second call.
        if wake and not any(claim.tag and claim.fits(each) for claim in sight.claims.values() for each in slots):
            await self._same_run()
        if max(map(last_task, slots)) < 0 <= max(map(last_task, sight.slots)):
            raise EngineDown("the model has been loaded again")
        return slots

    async def _look(self, *, wake: bool = False) -> None:
        """Drops the claims that no longer hold. Raises EngineDown once this run is over."""
        sight = self.sight
        if sight.ending:
            raise EngineDown(sight.ending)
        settled = {slot: claim for slot, claim in sight.claims.items() if not claim.running}
        try:
            slots = await self._read_slots(wake=wake)
        except (EngineDown, ApiError) as error:
            raise self._end(str(error)) from error
        known = {last_task(each) for each in sight.slots}
        sight.others_came |= any(last_task(each) not in known and tag_of(each) not in sight.tags for each in slots)
        sight.slots, sight.when = slots, time.monotonic()
        for claim in sight.claims.values():
            claim.place = next((each["id"] for each in slots if claim.fits(each)), claim.place)
        for slot, claim in settled.items() if slots else ():
            if sight.claims.get(slot) is claim and not self._holds(claim):
                del sight.claims[slot]

    def _holds(self, claim: _Claim) -> bool:
        slots = self.sight.slots
        if claim.place is None or not claim.fits(seen := slots[claim.place]):
            return False
        if "n_prompt_tokens" in seen:
            return bool(seen["n_prompt_tokens"])
        # b9222 does not show that a slot was emptied, so any task that began later counts as having done it.
        others = (last_task(each) for each in slots if tag_of(each) not in claim.beside)
        return not (self.facts.clears_idle and max(others, default=-1) > max(last_task(seen), claim.newest_task))

    async def lost_slots(self, *, wake: bool) -> set[int]:
        await self._look(wake=wake)
        return set(range(self.facts.slots)) - set(self.sight.claims)

    def _place(self, slot: int) -> int:
        claims = self.sight.claims
        if slot in claims and (place := claims[slot].place) is not None:
            return place
        taken = {claim.place for claim in claims.values()}
        unclaimed = [each for each in self.sight.slots if each["id"] not in taken]
        return int(min(unclaimed, key=expendability)["id"]) if unclaimed else slot

    @contextmanager
    def _step(self, slot: int, reuse: bool, learning_rate: object = None) -> Iterator[bool]:
        """Aims the slot's next request, and gives whether that may reuse state."""
        free, ours = self.places_requests, slot in self.sight.claims
        tag = _tag(learning_rate if isinstance(learning_rate, float) else self.learning_rate)
        self.sight.tags.append(tag)
        self.sight.claims[slot] = claim = _Claim(None if free else self._place(slot), tag, running=True)
        self.api.aims[slot] = {"id_slot": -1 if free else claim.place, TAG_FIELD: tag}
        try:
            yield free or (reuse and ours)
        finally:
            claim.running, claim.beside = False, {other.tag for other in self.sight.claims.values() if other.tag}

    async def prefill(self, slot: int, tokens: Tokens, *, reuse: bool) -> Usage:
        with self._step(slot, reuse) as reuse:
            return await super().prefill(slot, tokens, reuse=reuse)

    async def generate(self, slot: int, request: Request, emit: Emit, *, reuse: bool, earlier: Usage | None) -> Usage:
        with self._step(slot, reuse, msgspec.json.decode(request.fields.get(TAG_FIELD, b"null"))) as reuse:
            usage = await super().generate(slot, request, emit, reuse=reuse, earlier=earlier)
        # Only --context-shift lets a sequence outgrow its slot.
        if usage.reused + usage.computed + usage.generated >= self.facts.context:
            self.sight.claims.pop(slot, None)
        return usage

    async def _own_place(self, slot: int) -> int:
        claim = self.sight.claims.get(slot)
        if (claim and claim.place is None) or time.monotonic() > self.sight.when + _FRESH_SECONDS:
            await self._look()
        if slot not in self.sight.claims:
            raise SlotTaken
        return self._place(slot)

    async def save(self, slot: int, file: Path) -> float:
        place = await self._own_place(slot)
        reply = await self.api.slot_action(place, "save", file)
        # Another client's request may have come first. b9222 answers 200 to a failed save, so check the size.
        await self._look(wake=not self.facts.swappable)
        if not (claim := self.sight.claims.get(slot)) or claim.place != place or not reply["n_saved"]:
            self.sight.claims.pop(slot, None)
            raise SlotTaken
        if not reply["n_written"] or (not self.facts.snapshots and reply["n_written"] != file.stat().st_size):
            raise StateRefused("the server wrote an incomplete file")
        return float(reply["timings"]["save_ms"]) / 1000

    async def _look_until_placed(self) -> None:
        """A request on its way may take any slot. A restore into that would wait for its reply, and overwrite it."""
        deadline, claims = time.monotonic() + _PLACING_SECONDS, self.sight.claims.values()
        await self._look()
        while any(claim.running and claim.place is None for claim in claims):
            if time.monotonic() > deadline or all(seen["is_processing"] for seen in self.sight.slots):
                return
            await asyncio.sleep(0.002)
            await self._look()

    async def restore(self, slot: int, file: Path) -> float:
        await self._look_until_placed()
        claims = self.sight.claims
        seen = self.sight.slots[place := self._place(slot)]
        if seen["is_processing"]:
            raise StateRefused("other clients are using the server's slots")
        claims[slot] = claim = _Claim(place, running=True)
        try:
            if self.keeps_checkpoints or self.sight.adapters:
                # A request that reuses nothing drops the slot's checkpoints and gives it the default adapters.
                self.api.aims[slot] = {"id_slot": place}
                await self.api.prefill(slot, await self.api.tokenize("Hello"), reuse=False)
                await self._look()
            seconds = await super().restore(place, file)
        except BaseException:
            del claims[slot]
            raise
        claim.task, claim.newest_task = last_task(self.sight.slots[place]), max(map(last_task, self.sight.slots))
        claim.running = False
        return seconds

    async def erase(self, slot: int) -> None:
        await self._look()
        if (claim := self.sight.claims.pop(slot, None)) and claim.place is not None and self.facts.layout:
            await super().erase(claim.place)

    async def holds_more(self, wanted: Tokens, restorable: int) -> bool:
        """The server shows neither its RAM cache nor its slots' tokens, but it can be made to load and save them."""
        sight = self.sight
        if not sight.others_came or self.facts.snapshots or not self.facts.layout:
            return False
        await self._look()
        before = [seen.get("n_prompt_tokens") for seen in sight.slots]
        # The server loads its best state for a prompt before it finds the last token invalid, and computes nothing.
        with suppress(ApiError):
            await self.api.call("/completion", {"prompt": [*wanted.ids(), _NO_TOKEN], "n_predict": 1})
        await self._look()
        # That may have swapped any idle slot. Only its length shows it, and on b9222 nothing does.
        swapped = [seen["id"] for seen in sight.slots if seen.get("n_prompt_tokens", -1) != before[seen["id"]]]
        for slot in [slot for slot, claim in sight.claims.items() if claim.place in swapped and not claim.running]:
            del sight.claims[slot]
        ours = {claim.place for claim in sight.claims.values()}
        for seen in (seen for seen in sight.slots if seen["id"] not in ours and not seen["is_processing"]):
            if seen.get("n_prompt_tokens", len(wanted)) > restorable:
                with suppress(StateRefused, UnknownLayout, OSError):
                    async with self.staging.blank(len(wanted) * self.facts.layout.token_bytes, recycle=False) as file:
                        await self.api.save(seen["id"], file.path)
                        if (await in_thread(_tokens, file.path)).shared_with(wanted) > restorable:
                            return True
        return False

    async def failed(self) -> str:
        await race(self.sight.ended.wait(), self._poll())
        return self.sight.ending

    async def _poll(self) -> None:
        try:
            while await self.api.awake():
                await asyncio.sleep(POLL_SECONDS)
            self._end("the model sleeps or was unloaded")
        except (EngineDown, ApiError) as error:
            self._end(str(error))


def _tokens(path: Path) -> Tokens:
    with path.open("rb") as file:
        return parse.read_tokens(file.fileno())
