"""The /chat routes."""

import time
import uuid

import grpc
from aiohttp import web

from kvmesh.errors import BadRequest
from kvmesh_router.conversations import wire
from kvmesh_router.conversations.history import History, Lease, name_of
from kvmesh_router.conversations.turn import Turn
from kvmesh_router.event_stream import EventStream
from kvmesh_router.fleet import Fleet
from kvmesh_router.gateway import Gateway
from kvmesh_router.handlers import TENANT, json_response

# Clients expect 503 while no engine is ready, so only a worker that is about to come back is waited for.
_ENGINE_SECONDS = 1


class ConversationRoutes:
    def __init__(self, indexer: grpc.aio.Channel, fleet: Fleet, gateway: Gateway, queue_seconds: float) -> None:
        self._history = History(indexer, fleet.trust, queue_seconds)
        self._fleet = fleet
        self._gateway = gateway

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/chat", self._chat),
            web.post("/chat/reset", self._reset),
            web.get("/chat/history", self._read),
        ]

    async def active(self) -> dict[str, int]:
        """The conversations that were used lately, counted by the worker that served their last turn."""
        return await self._history.active()

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        request, tenant = wire.read(await http.read(), wire.ChatRequest), http[TENANT]
        request.session_id = request.session_id or str(uuid.uuid4())
        links = await self._fleet.usable(request.model, time.monotonic() + _ENGINE_SECONDS)
        lease = Lease(self._history, name_of(tenant, request.session_id))
        # The reply must have its room on whichever worker gets it.
        context = min(filter(None, (link.status.context for link in links)), default=0)
        turn = Turn(self._gateway, lease, request, tenant, context)
        # Before the stream, whose heartbeats would turn a 503 into an event.
        await lease.join()
        return await EventStream(http, turn.reply).relay(turn.run)

    async def _reset(self, http: web.Request) -> web.Response:
        session_id = wire.read(await http.read(), wire.Session).session_id
        await self._history.reset(name_of(http[TENANT], session_id))
        return json_response({"status": "ok", "session_id": session_id})

    async def _read(self, http: web.Request) -> web.Response:
        if not (session_id := http.query.get("session_id")):
            raise BadRequest("the query needs a `session_id`", param="session_id", status=wire.INVALID)
        conversation = await self._history.read(name_of(http[TENANT], session_id))
        said = ((("user", turn.user), ("assistant", turn.assistant.strip())) for turn in conversation.turns)
        slots = (slot for link in self._fleet.links.values() if link.connected for slot in link.status.slots)
        held = (slot.tokens for slot in slots if slot.turn and slot.turn == conversation.mark)
        return json_response(
            {
                "session_id": session_id,
                "turns": len(conversation.turns),
                "history": [{"role": role, "content": text} for turn in said for role, text in turn],
                "tokens_in_engine": max(held, default=0),
            }
        )
