"""The conversations that the indexer keeps, and a turn's lease on one."""

import asyncio
import hashlib
import secrets
import time
from contextlib import suppress

import grpc
import structlog

from kvmesh import rpc
from kvmesh.errors import BadRequest, Unavailable
from kvmesh.tasks import uninterrupted
from kvmesh.trust import Trust
from kvmesh.v1 import conversations_pb2 as pb
from kvmesh.v1.conversations_pb2_grpc import ConversationsStub

log = structlog.get_logger()


# A dead router holds up a conversation for twice this long.
_LEASE_SECONDS = 5
_RENEW_SECONDS = 1
# How long Redis or the indexer may take to come back.
_OUTAGE_SECONDS = 30
_CALL_SECONDS = 10
_BRIEF_SECONDS = 0.5
_POLL_SECONDS = 0.025


def name_of(tenant: bytes, session_id: str) -> pb.ConversationName:
    return pb.ConversationName(tenant=tenant, session=hashlib.sha256(session_id.encode(errors="replace")).digest())


class History:
    """`call`, `read` and `reset` raise ApiError."""

    def __init__(self, indexer: grpc.aio.Channel, trust: Trust, queue_seconds: float) -> None:
        self.stub = ConversationsStub(indexer)
        self.queue_seconds = queue_seconds
        self._trust = trust

    async def call[Question, Answer](
        self, method: grpc.aio.UnaryUnaryMultiCallable[Question, Answer], request: Question
    ) -> Answer:
        """Repeats the call through an outage."""
        deadline = time.monotonic() + min(_OUTAGE_SECONDS, self.queue_seconds)
        while True:
            try:
                return await method(request, metadata=rpc.call_metadata(self._trust), timeout=_CALL_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() in (grpc.StatusCode.ABORTED, grpc.StatusCode.FAILED_PRECONDITION):
                    raise BadRequest(error.details() or "", status=409) from None
                if time.monotonic() > deadline:
                    # The details name addresses inside the fleet, which are for the log and not for a client.
                    log.warning("history is out of reach", reason=error.details())
                    cause = "the indexer or Redis is down, or Redis is full"
                    raise Unavailable(f"history is out of reach: {cause}") from None
            await asyncio.sleep(0.2)

    async def try_once[Question, Answer](
        self, method: grpc.aio.UnaryUnaryMultiCallable[Question, Answer], request: Question
    ) -> Answer | None:
        with suppress(grpc.aio.AioRpcError):
            return await method(request, metadata=rpc.call_metadata(self._trust), timeout=_BRIEF_SECONDS)
        return None

    async def read(self, name: pb.ConversationName) -> pb.Conversation:
        return await self.call(self.stub.ReadConversation, name)

    async def reset(self, name: pb.ConversationName) -> None:
        await self.call(self.stub.ResetConversation, name)

    async def active(self) -> dict[str, int]:
        counted = await self.try_once(self.stub.CountActive, pb.CountActiveRequest())
        return dict(counted.conversations) if counted else {}


class Lease:
    """One turn's place in its conversation's queue. Once it has joined, it must `store` or `leave`."""

    def __init__(self, history: History, name: pb.ConversationName) -> None:
        self._history, self._stub = history, history.stub
        self._ticket = pb.Ticket(conversation=name, id=secrets.token_hex(16), lease_ms=_LEASE_SECONDS * 1000)
        self._place = pb.BeginTurnResponse()

    async def join(self) -> None:
        try:
            self._place = await self._history.call(self._stub.BeginTurn, self._ticket)
        except BaseException:
            await uninterrupted(self.leave())
            raise

    async def acquire(self) -> pb.Conversation:
        """Waits for the earlier turns, and returns the conversation's window."""
        deadline = time.monotonic() + self._history.queue_seconds
        while self._place.ahead:
            if time.monotonic() > deadline:
                raise Unavailable("the turn waited too long for the earlier turns of its conversation")
            await asyncio.sleep(min(_RENEW_SECONDS, _POLL_SECONDS * self._place.ahead))
            self._place = await self._history.call(self._stub.BeginTurn, self._ticket)
        return self._place.conversation

    async def keep(self) -> None:
        """Ends only by raising: the turn can no longer be stored."""
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with suppress(Unavailable):
                await self._history.call(self._stub.RenewTurn, self._ticket)

    async def store(self, result: pb.TurnResult) -> None:
        try:
            await self._history.call(self._stub.EndTurn, pb.EndTurnRequest(ticket=self._ticket, result=result))
        except Unavailable as error:
            raise Unavailable(f"this turn may not be stored, since {error}") from None

    async def leave(self) -> None:
        # Failing that, the lease runs out.
        await self._history.try_once(self._stub.EndTurn, pb.EndTurnRequest(ticket=self._ticket))
