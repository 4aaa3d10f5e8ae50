"""Slow senders, on the router's own intake with its patience cut short."""

import asyncio
import contextlib

import grpc
import pytest
from aiohttp import web

from kvmesh import rpc
from kvmesh.errors import ApiError
from kvmesh.trust import Trust
from kvmesh.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server
from kvmesh_router import grpc_intake, http_intake
from kvmesh_router.room import Room

HEAD = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n\r\n"


@pytest.fixture
async def connection(monkeypatch):
    async def count(request):
        try:
            return web.Response(text=str(len(await request.read())))
        except ApiError as error:
            return web.Response(status=error.status)

    monkeypatch.setattr(http_intake, "HEADER_SECONDS", 0.5)
    monkeypatch.setattr(http_intake, "BODY_SECONDS", 0.1)
    app, room = web.Application(), Room()
    app.router.add_post("/", count)
    runner = http_intake.Runner(app, room, 0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    reader, writer = await asyncio.open_connection(*runner.addresses[0])
    yield reader, writer
    writer.close()
    await runner.cleanup()
    assert room.used == 0


async def answer_while_dripping(reader, writer):
    answer = asyncio.ensure_future(reader.readline())
    while not answer.done():
        writer.write(b"a")
        await asyncio.wait([answer], timeout=0.02)
    with contextlib.suppress(ConnectionError):
        return answer.result()
    return b""


async def test_headers_that_never_end_lose_their_connection(connection):
    connection[1].write(b"POST / HTTP/1.1\r\nName: ")
    assert await answer_while_dripping(*connection) == b""


@pytest.mark.parametrize("head_start", [0, 90_000])
async def test_a_body_that_drips_is_refused_however_fast_it_began(connection, head_start):
    connection[1].write(HEAD + bytes(head_start))
    assert b" 408 " in await answer_while_dripping(*connection)


async def test_a_grpc_call_whose_message_never_comes_is_refused(monkeypatch):
    monkeypatch.setattr(grpc_intake, "MESSAGE_SECONDS", 0.05)
    services = {"kvmesh.v1.Inference": lambda server: add_InferenceServicer_to_server(InferenceServicer(), server)}
    async with (
        rpc.serve("127.0.0.1", 0, Trust(), services, public=grpc_intake.Intake(Room())) as server,
        rpc.open_channel(f"127.0.0.1:{server.port}", Trust()) as channel,
    ):
        call = channel.stream_unary("/kvmesh.v1.Inference/Chat")()
        assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert "did not come" in await call.details()
