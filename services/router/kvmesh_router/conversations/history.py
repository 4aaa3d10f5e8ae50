"""The conversations that the indexer keeps, and a turn's lease on one."""

import asyncio
import hashlib
import secrets
import time
from contextlib import suppress
from typing import TypeVar

import grpc
import structlog

from kvmesh import rpc
from kvmesh.errors import ApiError, BadRequest, Unavailable
from kvmesh.trust import Trust
from kvmesh.v1 import conversations_pb2 as pb
from kvmesh.v1.conversations_pb2_grpc import ConversationsStub

log = structlog.get_logger()

Question = TypeVar("Question")
Answer = TypeVar("Answer")

# How long a dead router holds up a conversation, and how long a finished turn waits for Redis to come back.
_LEASE_SECONDS = 10
_RENEW_SECONDS = 1
# With the call that leaves the queue, less than a heartbeat: a frozen Redis then still gives an HTTP status.
_CALL_SECONDS = 3
_BRIEF_SECONDS = 0.5
_POLL_SECONDS = 0.025


def name_of(tenant: bytes, session_id: str) -> pb.ConversationName:
    return pb.ConversationName(tenant=tenant, session=hashlib.sha256(session_id.encode(errors="replace")).digest())


class History:
    """Every method but `active` raises ApiError."""

    def __init__(self, indexer: grpc.aio.Channel, trust: Trust) -> None:
        self.stub = ConversationsStub(indexer)
        self._trust = trust

    async def call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[Question, Answer]",
        request: Question,
        seconds: float = _CALL_SECONDS,
    ) -> Answer:
        try:
            return await method(request, metadata=rpc.call_metadata(self._trust), timeout=seconds)
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.ABORTED, grpc.StatusCode.FAILED_PRECONDITION):
                raise BadRequest(error.details() or "", status=409) from None
            # The details name addresses inside the fleet, which are for the log and not for a client.
            log.warning("history is out of reach", reason=error.details())
            raise Unavailable("history is out of reach: the indexer or Redis is down, or Redis is full") from None

    async def read(self, name: pb.ConversationName) -> pb.Conversation:
        return await self.call(self.stub.ReadConversation, name, _LEASE_SECONDS)

    async def reset(self, name: pb.ConversationName) -> None:
        await self.call(self.stub.ResetConversation, name)

    async def active(self) -> dict[str, int]:
        request, metadata = pb.CountActiveRequest(), rpc.call_metadata(self._trust)
        with suppress(grpc.aio.AioRpcError):
            return dict((await self.stub.CountActive(request, metadata=metadata, timeout=_BRIEF_SECONDS)).conversations)
        return {}


class Lease:
    """One turn's place in its conversation's queue. After `acquire`, however that ends, call `store` or `leave`."""

    def __init__(self, history: History, name: pb.ConversationName) -> None:
        self._call, self._stub = history.call, history.stub
        self._ticket = pb.Ticket(conversation=name, id=secrets.token_hex(16), lease_ms=_LEASE_SECONDS * 1000)

    async def acquire(self, patience: float) -> pb.Conversation:
        """Waits for the earlier turns, and returns the conversation's window."""
        deadline = time.monotonic() + patience
        while (place := await self._call(self._stub.BeginTurn, self._ticket)).ahead:
            if time.monotonic() > deadline:
                raise Unavailable("the turn waited too long for the earlier turns of its conversation")
            await asyncio.sleep(min(_RENEW_SECONDS, _POLL_SECONDS * place.ahead))
        return place.conversation

    async def keep(self) -> None:
        """Ends only by raising: the turn can no longer be stored."""
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with suppress(Unavailable):
                await self._call(self._stub.RenewTurn, self._ticket)

    async def store(self, result: pb.TurnResult) -> None:
        deadline = time.monotonic() + _LEASE_SECONDS
        while True:
            try:
                await self._call(self._stub.EndTurn, pb.EndTurnRequest(ticket=self._ticket, result=result))
                return
            except Unavailable as error:
                if time.monotonic() > deadline:
                    raise Unavailable(f"this turn may not be stored, since {error}") from None
            await asyncio.sleep(0.2)

    async def leave(self) -> None:
        # Otherwise the lease runs out.
        with suppress(ApiError):
            await self._call(self._stub.EndTurn, pb.EndTurnRequest(ticket=self._ticket), _BRIEF_SECONDS)
