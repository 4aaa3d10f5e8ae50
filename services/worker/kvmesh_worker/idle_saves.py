"""Saves the slots that no request is using, at the moments when that costs least."""

import asyncio
import time

from kvmesh.prefix import Tokens
from kvmesh_worker import decisions
from kvmesh_worker.engine import EngineDown
from kvmesh_worker.slot_cache import SlotCache
from kvmesh_worker.slots import Slot

# Bytes a second that idle saves may write, on average, when staging is on disk.
_IDLE_DISK_RATE = 5e6


def due_before_the_end(cache: SlotCache, slot: Slot, *, stream: bool) -> bool:
    """Whether the next request may leave no time for an idle save, and so the end of a reply should wait for one."""
    facts, held, rates, stalled = cache.engine.facts, slot.held, cache.meter.rates, len(cache.jobs)
    # It may be for another model. On a shared engine, any other conversation can empty the slot.
    crowded = facts.shared and cache.crowded and stream and decisions.saves_ahead(held, rates, stalled=stalled)
    pays = held.storable and decisions.saves(held.saved, held.length, rates, stalled=stalled)
    return (facts.swappable or crowded) and pays


def _next_save(cache: SlotCache) -> tuple[Slot, float] | None:
    """A slot that no request is using, and when to save it."""
    rates, jobs = cache.meter.rates, cache.jobs
    idle = sorted((slot for slot in cache.slots if not slot.job), key=lambda slot: slot.used)
    if not (unsaved := [slot for slot in idle if slot.held.unsaved]):
        return None
    if cache.crowded and all(job.replying_since for job in jobs):
        # The slot that the next conversation will take is kept ready for it. A shared engine may take any.
        wanted = unsaved[0] if cache.engine.facts.shared else cache.choose(b"", Tokens(), 0)
        if wanted.held.unsaved and decisions.saves_ahead(wanted.held, rates, stalled=len(jobs)):
            return wanted, 0
    worthwhile = (s for s in unsaved if not jobs or decisions.saves_in_passing(s.held, rates, stalled=len(jobs)))
    if not (slot := next(worthwhile, None)):
        return None
    # A client that answers at once must not find the engine saving, so longer saves wait for a longer pause.
    quiet_since = slot.used if jobs else max(each.used for each in cache.slots)
    return slot, quiet_since + 0.2 + min(10, 5 * decisions.displace_seconds(slot.held, rates))


async def keep_saving(cache: SlotCache) -> None:
    """Saves all of them once the engine is idle, until then those that pay."""
    next_disk_write = 0.0
    while True:
        seen = cache.changed.changes
        if not (upcoming := _next_save(cache)):
            await cache.changed.wait(since=seen)
            continue
        slot, due = upcoming
        size = cache.meter.file_bytes(slot.held.length)
        on_disk = not cache.archive.staging.fits_in_memory(size)
        if (delay := max(due, next_disk_write * on_disk) - time.monotonic()) > 0:
            await cache.changed.wait(delay, since=seen)
            continue
        if on_disk:
            next_disk_write = time.monotonic() + size / _IDLE_DISK_RATE
        try:
            await cache.refresh(wake=False)
            await cache.save(slot)
        except EngineDown:
            await asyncio.sleep(1)
