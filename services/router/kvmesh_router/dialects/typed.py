"""The messages of `kvmesh.v1.Inference`, to and from the engine's JSON."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw

from kvmesh.errors import BadRequest
from kvmesh.v1 import inference_pb2 as api
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router import engine_request, limits
from kvmesh_router.decoding import decode
from kvmesh_router.dialects.chat_reply import Delta, Reading
from kvmesh_router.dialects.chat_request import Call, ChatRequest, Image, Message, Settings, Tool
from kvmesh_router.task import ClientRequest

_ROLES = ("system", "user", "assistant", "tool")
_FINISH_REASONS = {"length": api.FINISH_REASON_LENGTH, "tool_calls": api.FINISH_REASON_TOOL_CALLS}


def _object(text: str, field: str) -> Raw:
    if text:
        limits.check_json(text.encode(), f"`{field}`")
        decode(text.encode(), dict[str, Raw], f"`{field}`")
    return Raw(text.encode())


def _sampling(sampling: api.Sampling) -> dict[str, object]:
    return {field.name: list(value) if field.is_repeated else value for field, value in sampling.ListFields()}


def _message(message: api.ChatMessage) -> Message:
    if message.role not in _ROLES:
        raise BadRequest(f"`messages.role` must be one of {', '.join(_ROLES)}")
    translated = Message.of(message.role, [message.content, *map(Image.at, message.images)], message.tool_call_id)
    translated.reasoning_content = message.reasoning
    translated.tool_calls = [Call.of(call.id, call.name, call.arguments_json) for call in message.tool_calls]
    return translated


def read_chat(request: api.ChatRequest, tenant: bytes, *, stream: bool = False) -> ClientRequest:
    settings = Settings(model=request.model, stream=stream, cache_salt=request.cache_salt)
    tools = [
        Tool.of(tool.name, tool.description, _object(tool.parameters_json, "tools.parameters_json"))
        for tool in request.tools
    ]
    chat = ChatRequest.of(settings, list(map(_message, request.messages)), tools)
    if request.tool_choice not in ("", "auto", "required", "none"):
        raise BadRequest("`tool_choice` must be auto, required or none")
    if request.response_schema_json:
        chat.require_schema(_object(request.response_schema_json, "response_schema_json"))
    chosen = {"tool_choice": request.tool_choice or None, **_sampling(request.sampling)}
    return msgspec.structs.replace(chat, **chosen).parsed(tenant)


def read_completion(request: api.CompleteRequest, tenant: bytes, *, stream: bool = False) -> ClientRequest:
    if bool(request.prompt) == bool(request.tokens):
        raise BadRequest("give exactly one of `prompt` and `tokens`")
    body = {"model": request.model, "stream": stream, "cache_salt": request.cache_salt, **_sampling(request.sampling)}
    body["prompt"] = request.prompt or list(request.tokens)
    return engine_request.parse(msgspec.json.encode(body), pb.ENDPOINT_COMPLETION, tenant)


def fill(response: api.ChatResponse | api.CompleteResponse, deltas: Sequence[Delta]) -> None:
    text = "".join(delta.content or "" for delta in deltas)
    if isinstance(response, api.CompleteResponse):
        response.text = text
        return
    reasoning = "".join(delta.reasoning_content or "" for delta in deltas)
    calls: dict[int, api.ToolCall] = {}
    for position, piece in (pair for delta in deltas for pair in enumerate(delta.tool_calls)):
        index = position if piece.index is None else piece.index
        call = calls.setdefault(index, api.ToolCall(index=index, id=piece.id, name=piece.function.name))
        call.arguments_json += piece.function.arguments
    message = api.ChatMessage(role="assistant", content=text, reasoning=reasoning, tool_calls=calls.values())
    response.message.CopyFrom(message)


def finish(response: api.ChatResponse | api.CompleteResponse, reading: Reading) -> None:
    counts = reading.counts
    response.finish_reason = _FINISH_REASONS.get(reading.finish_reason, api.FINISH_REASON_STOP)
    response.usage.CopyFrom(
        api.Usage(prompt_tokens=counts.prompt, cached_tokens=counts.cached, completion_tokens=counts.generated)
    )
