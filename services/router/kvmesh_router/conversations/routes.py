"""The /chat routes."""

import grpc
from aiohttp import web

from kvmesh_router.fleet import Fleet
from kvmesh_router.gateway import Gateway


class ConversationRoutes:
    def __init__(self, indexer: grpc.aio.Channel, fleet: Fleet, gateway: Gateway, queue_seconds: float) -> None:
        pass

    def routes(self) -> list[web.RouteDef]:
        return []

    async def active(self) -> dict[str, int]:
        """The conversations that were used lately, counted by the worker that served their last turn."""
        return {}
