"""Conversations in Redis; history.lua has their keys and their logic."""

from importlib.resources import files
from typing import Any

import msgspec
from redis.asyncio import Redis, RedisCluster

from kvmesh.v1 import conversations_pb2 as pb


class Aborted(Exception):
    """The turn has lost its place."""


class Unreadable(Exception):
    pass


class _Turn(msgspec.Struct):
    user: str
    assistant: str


def key_of(name: pb.ConversationName) -> str:
    """Unlike the index's key it has nothing of the fleet's token, which may be changed or lost."""
    return f"kvmesh:conversation:{name.tenant.hex()}:{{{name.session.hex()}}}"


class History:
    """Every method raises Unreadable, and those that take a ticket Aborted."""

    def __init__(self, redis: Redis | RedisCluster) -> None:
        self._script = redis.register_script((files(__package__) / "history.lua").read_text())

    async def _run(self, name: pb.ConversationName, *arguments: bytes | str | int) -> list[Any]:
        status, *values = await self._script([key_of(name)], arguments)
        if status == b"reset":
            raise Aborted("the conversation was reset during this turn")
        if status == b"overtaken":
            raise Aborted("this turn was out of touch for too long, and the conversation has gone on without it")
        if status == b"unreadable":
            raise Unreadable(
                f"the conversation is stored in format {values[0].decode(errors='replace')}, which this kvmesh cannot "
                "read: upgrade it, or use another session_id"
            )
        return list(values)

    async def begin(self, ticket: pb.Ticket) -> pb.BeginTurnResponse:
        ahead, contents = await self._run(ticket.conversation, "begin", ticket.id, ticket.lease_ms)
        return pb.BeginTurnResponse(ahead=ahead, conversation=None if ahead else _conversation(*contents))

    async def renew(self, ticket: pb.Ticket) -> None:
        await self._run(ticket.conversation, "renew", ticket.id, ticket.lease_ms)

    async def leave(self, ticket: pb.Ticket) -> None:
        await self._run(ticket.conversation, "leave", ticket.id)

    async def store(self, ticket: pb.Ticket, result: pb.TurnResult) -> None:
        turn = msgspec.json.encode(_Turn(result.exchange.user, result.exchange.assistant))
        await self._run(ticket.conversation, "store", ticket.id, turn, result.system, result.window, result.mark.hex())

    async def read(self, name: pb.ConversationName) -> pb.Conversation:
        (contents,) = await self._run(name, "read")
        return _conversation(*contents)

    async def reset(self, name: pb.ConversationName) -> None:
        await self._run(name, "reset")


def _conversation(system: bytes | None, window: bytes | int, mark: bytes, turns: list[bytes | None]) -> pb.Conversation:
    try:
        decoded = (msgspec.json.decode(turn or b"", type=_Turn) for turn in turns)
        return pb.Conversation(
            system=None if system is None else system.decode(),
            window=int(window),
            turns=[pb.Exchange(user=turn.user, assistant=turn.assistant) for turn in decoded],
            mark=bytes.fromhex(mark.decode()),
        )
    except msgspec.DecodeError, ValueError:
        raise Unreadable("the stored conversation is damaged: reset it, or use another session_id") from None
