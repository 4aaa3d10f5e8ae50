"""Attaches to a server whenever its model is loaded and wanted. The server is never started, stopped or signalled."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import structlog

from kvmesh.errors import ApiError, BadGateway
from kvmesh_worker.archive import Archive
from kvmesh_worker.attach.examine import examine
from kvmesh_worker.attach.remote import RemoteApi, Target
from kvmesh_worker.attach.shared_server import POLL_SECONDS, SharedServer
from kvmesh_worker.engine import Engine, EngineDown
from kvmesh_worker.llama.identity import FileFacts
from kvmesh_worker.llama.transport import Transport
from kvmesh_worker.standby import Standby

log = structlog.get_logger()


@asynccontextmanager
async def attach(
    transport: Transport, target: Target, archive: Archive, known: FileFacts, standby: Standby
) -> AsyncIterator[Engine]:
    server = await _when_wanted(RemoteApi(transport, target), archive, known, standby)
    log.info("attached", url=target.url, model=server.facts.model, mode=server.facts.advice)
    yield server


async def _when_wanted(api: RemoteApi, archive: Archive, known: FileFacts, standby: Standby) -> SharedServer:
    # A model that runs at our start is examined at once. Later that would keep it from sleeping, for nothing.
    eager, complaint = not standby.model, ""
    while True:
        try:
            awake = await api.awake()
            if standby.wanted.is_set() or (awake and eager):
                await api.wake()
                return await examine(api, archive, known)
            standby.offer(standby.model or api.target.alias or api.target.model)
        except (EngineDown, ApiError) as error:
            reason = error.message if isinstance(error, ApiError) else str(error)
            if reason != complaint:
                log.warning("waiting for the server", url=api.target.url, reason=(complaint := reason))
            if isinstance(error, ApiError):
                standby.fail(BadGateway(f"{api.target.url} cannot serve the model: {reason}"))
            else:
                standby.offer("")
            await asyncio.sleep(POLL_SECONDS / 5)
            continue
        eager = False
        with suppress(TimeoutError):
            await asyncio.wait_for(standby.wanted.wait(), POLL_SECONDS)
