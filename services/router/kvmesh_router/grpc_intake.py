"""Takes the public gRPC calls' messages in, within the limits."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import DecodeError

from kvmesh import rpc
from kvmesh.errors import ApiError, BadRequest
from kvmesh_router import limits
from kvmesh_router.room import Room, Share

# gRPC does not say how much of a message has come, so there is one limit for all sizes.
MESSAGE_SECONDS = 300
MOST_FIELDS = 200_000
# The most bytes that a token's id takes in a packed list.
_TOKEN_BYTES = 3
_PACKED_BYTES_A_FIELD = 64
_FIXED_BYTES = {1: 8, 5: 4}


def _number(data: memoryview, at: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError


def count_fields(data: memoryview, kind: Any, count: int = 0) -> int:
    """Adds to `count` the fields in a message of the descriptor `kind`. Decoded, an empty one takes 50 times more."""
    at = 0
    while at < len(data):
        if (count := count + 1) > MOST_FIELDS:
            raise BadRequest(f"the message has more than {MOST_FIELDS:,} fields")
        tag, at = _number(data, at)
        if tag & 7 in _FIXED_BYTES:
            at += _FIXED_BYTES[tag & 7]
            continue
        if tag & 7 not in (0, 2):
            raise DecodeError
        size, at = _number(data, at)
        if tag & 7 == 2:
            field = kind.fields_by_number.get(tag >> 3) if tag < 1 << 32 else None
            if field and field.message_type:
                count = count_fields(data[at : at + size], field.message_type, count)
            elif field and field.is_repeated and field.type != field.TYPE_STRING:
                limits.check_values(size // _TOKEN_BYTES, f"`{field.name}`")
                # A list may come in many pieces.
                count += size // _PACKED_BYTES_A_FIELD
            at += size
    return count


async def _receive(context: rpc.Context, method: str, parse: Callable[[bytes], object], share: Share) -> object:
    try:
        async with asyncio.timeout(MESSAGE_SECONDS):
            data = await context.read()
        if not isinstance(data, bytes):
            raise BadRequest("the call has no message")
        share.grow(len(data))
        if len(data) > 2 * MOST_FIELDS:
            described = descriptor_pool.Default().FindMethodByName(method[1:].replace("/", "."))
            count_fields(memoryview(data), described.input_type)
        return parse(data)
    except TimeoutError:
        raise BadRequest(f"the message did not come within {MESSAGE_SECONDS} seconds") from None
    except DecodeError:
        raise BadRequest(f"the message is not a request for {method}") from None


class Intake(grpc.aio.ServerInterceptor):
    """Handles each call as one with a stream of requests, since gRPC would wait for ever for a single one."""

    def __init__(self, room: Room) -> None:
        self._room = room

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if not (handler and details.method.startswith("/kvmesh.")):
            return handler

        async def limited(_requests: object, context: rpc.Context) -> Any:
            with Share(self._room) as share:
                try:
                    request = await _receive(context, details.method, handler.request_deserializer, share)
                except ApiError as error:
                    code, message = grpc.StatusCode[error.grpc_status], error.message
                else:
                    return await (handler.unary_unary or handler.unary_stream)(request, context)
            return await context.abort(code, message)

        make = grpc.stream_unary_rpc_method_handler if handler.unary_unary else grpc.stream_stream_rpc_method_handler
        return make(limited, response_serializer=handler.response_serializer)
