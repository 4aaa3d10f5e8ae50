"""The public gRPC services."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial

import grpc
import msgspec

from kvmesh import rpc
from kvmesh.errors import ApiError, BadRequest
from kvmesh.logs import REQUEST_ID_HEADER, current_request_id
from kvmesh.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc, records_pb2
from kvmesh.v1 import inference_pb2 as api
from kvmesh_router import admin
from kvmesh_router.access import Keys
from kvmesh_router.dialects import typed
from kvmesh_router.dialects.chat_reply import Delta, Reading
from kvmesh_router.fleet import Fleet
from kvmesh_router.gateway import Gateway
from kvmesh_router.handlers import SOURCE_HEADER
from kvmesh_router.records.book import DEFAULT_LIMIT, Book
from kvmesh_router.task import ClientRequest


@asynccontextmanager
async def _call[T](context: rpc.Context, admit: Callable[[Mapping[str, str]], T]) -> AsyncIterator[T]:
    """Gives a call its id, checks its key, and turns its error into a status."""
    headers = rpc.headers_of(context)
    rpc.begin_request(headers)
    await context.send_initial_metadata([(REQUEST_ID_HEADER, current_request_id())])
    try:
        yield admit(headers)
    except ApiError as error:
        # Clients refuse long metadata, and would then report another code.
        await context.abort(grpc.StatusCode[error.grpc_status], error.message[:600])


class Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, gateway: Gateway, keys: Keys, book: Book) -> None:
        self._gateway = gateway
        self._keys = keys
        self._book = book

    @asynccontextmanager
    async def _recorded(self, method: str, context: rpc.Context) -> AsyncIterator[bytes]:
        """Gives the caller's tenant."""
        async with _call(context, self._keys.tenant) as tenant:
            with self._book.recording(f"/kvmesh.v1.Inference/{method}", tenant) as visit:
                yield tenant
                visit.status = 200
                context.set_trailing_metadata(((SOURCE_HEADER, visit.source),))

    async def _whole[Response: (api.ChatResponse, api.CompleteResponse)](
        self, request: ClientRequest, response: Response
    ) -> Response:
        reading, deltas = Reading(), list[Delta]()

        async def keep(data: bytes) -> None:
            deltas.extend(reading.deltas(data))

        await self._gateway.generate(request, keep)
        typed.fill(response, deltas)
        typed.finish(response, reading)
        return response

    async def _stream[Response: (api.ChatResponse, api.CompleteResponse)](
        self, request: ClientRequest, kind: type[Response], context: rpc.Context
    ) -> None:
        reading = Reading()

        async def write(data: bytes) -> None:
            deltas = reading.deltas(data)
            if any(delta.content or delta.reasoning_content or delta.tool_calls for delta in deltas):
                typed.fill(piece := kind(), deltas)
                await context.write(piece)

        await self._gateway.generate(request, write)
        typed.finish(last := kind(), reading)
        await context.write(last)

    async def Chat(self, request: api.ChatRequest, context: rpc.Context) -> api.ChatResponse:
        async with self._recorded("Chat", context) as tenant:
            return await self._whole(typed.read_chat(request, tenant), api.ChatResponse())

    async def StreamChat(self, request: api.ChatRequest, context: rpc.Context) -> None:  # type: ignore[override]
        async with self._recorded("StreamChat", context) as tenant:
            await self._stream(typed.read_chat(request, tenant, stream=True), api.ChatResponse, context)

    async def Complete(self, request: api.CompleteRequest, context: rpc.Context) -> api.CompleteResponse:
        async with self._recorded("Complete", context) as tenant:
            return await self._whole(typed.read_completion(request, tenant), api.CompleteResponse())

    async def StreamComplete(self, request: api.CompleteRequest, context: rpc.Context) -> None:  # type: ignore[override]
        async with self._recorded("StreamComplete", context) as tenant:
            await self._stream(typed.read_completion(request, tenant, stream=True), api.CompleteResponse, context)

    async def Tokenize(self, request: api.TokenizeRequest, context: rpc.Context) -> api.TokenizeResponse:
        async with _call(context, self._keys.tenant):
            body = msgspec.json.encode({"content": request.text, "add_special": request.add_special})
            answer = await self._gateway.query("/tokenize", request.model, body)
            return api.TokenizeResponse(tokens=msgspec.json.decode(answer)["tokens"])

    async def Warm(self, request: api.WarmRequest, context: rpc.Context) -> api.WarmResponse:
        async with self._recorded("Warm", context) as tenant:
            if request.HasField("chat"):
                parsed = typed.read_chat(request.chat, tenant)
            elif request.HasField("completion"):
                parsed = typed.read_completion(request.completion, tenant)
            else:
                raise BadRequest("give `chat` or `completion`")
            done = await self._gateway.warm(parsed)
            return api.WarmResponse(usage=api.Usage(prompt_tokens=done.prompt_tokens, cached_tokens=done.reused_tokens))


class Admin(admin_pb2_grpc.AdminServicer):
    def __init__(self, fleet: Fleet, keys: Keys, book: Book) -> None:
        self._fleet = fleet
        self._keys = keys
        self._book = book

    def _reader(self, headers: Mapping[str, str]) -> bytes:
        self._keys.check_admin(headers)
        return self._keys.tenant(headers)

    async def ListWorkers(
        self, request: admin_pb2.ListWorkerInfoRequest, context: rpc.Context
    ) -> admin_pb2.ListWorkerInfoResponse:
        async with _call(context, self._keys.check_admin):
            return admin_pb2.ListWorkerInfoResponse(workers=map(_info, admin.workers(self._fleet)))

    async def DrainWorker(self, request: admin_pb2.DrainWorkerRequest, context: rpc.Context) -> admin_pb2.WorkerInfo:
        async with _call(context, self._keys.check_admin):
            return _info(await admin.set_drained(self._fleet, request.id, drained=True))

    async def ResumeWorker(self, request: admin_pb2.ResumeWorkerRequest, context: rpc.Context) -> admin_pb2.WorkerInfo:
        async with _call(context, self._keys.check_admin):
            return _info(await admin.set_drained(self._fleet, request.id, drained=False))

    async def ListRequests(
        self, request: admin_pb2.ListRequestsRequest, context: rpc.Context
    ) -> admin_pb2.ListRequestsResponse:
        async with _call(context, self._reader) as reader:
            records = await self._book.read(records_pb2.RecordFilter(), request.limit or DEFAULT_LIMIT, reader)
            return admin_pb2.ListRequestsResponse(requests=records)

    async def GetRequest(self, request: admin_pb2.GetRequestRequest, context: rpc.Context) -> records_pb2.RequestRecord:
        async with _call(context, self._reader) as reader:
            return await self._book.find(records_pb2.RecordFilter(id=request.id), reader)

    async def GetStats(self, request: records_pb2.ReadTotalsRequest, context: rpc.Context) -> records_pb2.Totals:
        async with _call(context, self._keys.check_admin):
            return await self._book.totals()


def _info(view: admin.WorkerView) -> admin_pb2.WorkerInfo:
    fields = vars(view).copy()
    fields["engine_statistics"] = bytes(view.engine_statistics or b"").decode()
    return admin_pb2.WorkerInfo(**fields)


def services(fleet: Fleet, gateway: Gateway, keys: Keys, book: Book) -> rpc.Services:
    inference = Inference(gateway, keys, book)
    return {
        "kvmesh.v1.Inference": partial(inference_pb2_grpc.add_InferenceServicer_to_server, inference),
        "kvmesh.v1.Admin": partial(admin_pb2_grpc.add_AdminServicer_to_server, Admin(fleet, keys, book)),
    }
