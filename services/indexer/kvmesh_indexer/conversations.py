"""The Conversations gRPC service."""

from collections.abc import Awaitable
from functools import partial

import grpc
import structlog
from redis.asyncio import Redis, RedisCluster

from kvmesh import rpc
from kvmesh.tasks import Background
from kvmesh.v1 import conversations_pb2 as pb
from kvmesh.v1 import conversations_pb2_grpc
from kvmesh_indexer.activity import Activity
from kvmesh_indexer.faults import REDIS_FAULTS, answer
from kvmesh_indexer.history import Aborted, History, Unreadable

log = structlog.get_logger()


class ConversationsService(conversations_pb2_grpc.ConversationsServicer):
    def __init__(self, redis: Redis | RedisCluster, token: str) -> None:
        self._history = History(redis)
        self._activity = Activity(redis, token)
        self._background = Background()
        self._background.spawn(_warn_of_losses(redis))

    async def BeginTurn(self, request: pb.Ticket, context: rpc.Context) -> pb.BeginTurnResponse:
        await _check(context, request)
        return await _answer(context, self._history.begin(request))

    async def RenewTurn(self, request: pb.Ticket, context: rpc.Context) -> pb.RenewTurnResponse:
        await _check(context, request)
        await _answer(context, self._history.renew(request))
        return pb.RenewTurnResponse()

    async def EndTurn(self, request: pb.EndTurnRequest, context: rpc.Context) -> pb.EndTurnResponse:
        ticket, result = request.ticket, request.result
        await _check(context, ticket)
        stores = request.HasField("result")
        await _answer(context, self._history.store(ticket, result) if stores else self._history.leave(ticket))
        if result.worker:
            await self._activity.note(ticket.conversation, result.worker)
        if stores and rpc.adopt_request_id(context):
            log.info("stored a turn", window=result.window)
        return pb.EndTurnResponse()

    async def ReadConversation(self, request: pb.ConversationName, context: rpc.Context) -> pb.Conversation:
        return await _answer(context, self._history.read(request))

    async def ResetConversation(
        self, request: pb.ConversationName, context: rpc.Context
    ) -> pb.ResetConversationResponse:
        await _answer(context, self._history.reset(request))
        await self._activity.note(request, "")
        return pb.ResetConversationResponse()

    async def CountActive(self, request: pb.CountActiveRequest, context: rpc.Context) -> pb.CountActiveResponse:
        return pb.CountActiveResponse(conversations=await answer(context, self._activity.counts()))


async def _check(context: rpc.Context, ticket: pb.Ticket) -> None:
    if not (ticket.id and ticket.lease_ms):
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a ticket's id and lease_ms are required")


async def _answer[T](context: rpc.Context, call: Awaitable[T]) -> T:
    try:
        return await answer(context, call)
    except Aborted as error:
        await context.abort(grpc.StatusCode.ABORTED, str(error))
    except Unreadable as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


async def _warn_of_losses(redis: Redis | RedisCluster) -> None:
    try:
        # Hosted Redis often forbids CONFIG.
        info = await redis.info()
    except REDIS_FAULTS as error:
        log.warning("cannot tell whether Redis will keep the history of /chat", error=str(error))
        return
    if not info.get("aof_enabled"):
        log.warning("a restart of Redis can lose the history of /chat: set `appendonly yes`")
    if info.get("maxmemory") and info.get("maxmemory_policy", "").startswith("allkeys"):
        log.warning("a full Redis will evict the history of /chat: set `maxmemory-policy noeviction`")


def services(redis: Redis | RedisCluster, token: str) -> rpc.Services:
    service = ConversationsService(redis, token)
    return {"kvmesh.v1.Conversations": partial(conversations_pb2_grpc.add_ConversationsServicer_to_server, service)}
