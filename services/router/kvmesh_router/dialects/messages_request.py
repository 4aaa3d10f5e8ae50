"""A request to Anthropic's Messages API, as a chat request."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from kvmesh.errors import BadRequest
from kvmesh_router import limits
from kvmesh_router.dialects.chat_request import Call, ChatRequest, Image, Message, Part, Settings, Tool, is_given

_Stop = Annotated[str, Meta(min_length=1)]


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: str | list[_Block] = ""


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    source: _Source | str = ""
    id: str = ""
    name: str = ""
    input: Raw = Raw(b"{}")
    tool_use_id: str = ""
    tool_name: str = ""
    content: str | list[_Block] | None = None
    is_error: bool | None = None


class _Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Raw = Raw()


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str
    budget_tokens: int | None = None


class _Format(Struct):
    schema: Raw


class _Output(Struct):
    format: _Format | None = None


class MessagesRequest(Settings):
    messages: Annotated[list[_Turn], Meta(min_length=1, max_length=limits.MOST_MESSAGES)]
    system: str | list[_Block] | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    stop_sequences: Annotated[list[_Stop], Meta(max_length=limits.MOST_STOPS)] | None = None
    tools: Annotated[list[_Tool], Meta(max_length=limits.MOST_TOOLS)] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None


def translate(request: MessagesRequest) -> ChatRequest:
    messages = [Message.of("system", _parts(request.system, "system"))]
    for index, turn in enumerate(request.messages):
        messages += _messages(turn, f"messages[{index}].content")
    # Tools with a type of their own are run or defined by Anthropic's servers.
    ours = (tool for tool in request.tools or () if tool.type in (None, "custom") or is_given(tool.input_schema))
    chat = ChatRequest.of(request, messages, [Tool.of(tool.name, tool.description, tool.input_schema) for tool in ours])
    chat.max_tokens = request.max_tokens
    if choice := request.tool_choice:
        chat.parallel_tool_calls = False if choice.disable_parallel_tool_use else None
        if choice.type == "tool":
            chat.require_tool(choice.name)
        else:
            chat.tool_choice = "required" if choice.type == "any" else choice.type
    if thinking := request.thinking:
        chat.thinking_budget_tokens = thinking.budget_tokens
        if thinking.type == "disabled":
            chat.forbid_thinking()
    if request.output_config and request.output_config.format:
        chat.require_schema(request.output_config.format.schema)
    # The engine does not say which stop sequence it met, so the reply looks for them in a stream.
    chat.stream = bool(request.stream or request.stop_sequences)
    # The counts are due in a stream's first event, and when a stop sequence cuts it short.
    chat.timings_per_token = chat.stream
    return chat


def _messages(turn: _Turn, field: str) -> Iterator[Message]:
    blocks = [_Block("text", turn.content)] if isinstance(turn.content, str) else turn.content
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        parts = ["Error:" if result.is_error else "", *_parts(result.content, field)]
        yield Message.of("tool", parts, result.tool_use_id)
    said = [block for block in blocks if block.type not in ("tool_result", "tool_use", "thinking", "redacted_thinking")]
    if said or not results:
        message = Message.of(turn.role, _parts(said, field))
        message.reasoning_content = "".join(block.thinking for block in blocks)
        message.tool_calls = [
            Call.of(block.id, block.name, msgspec.json.format(bytes(block.input), indent=0).decode(errors="replace"))
            for block in blocks
            if block.type == "tool_use"
        ]
        yield message


def _parts(content: str | list[_Block] | None, field: str) -> Iterator[Part]:
    if not isinstance(content, list):
        yield content or ""
        return
    for block in content:
        match block.type, block.source:
            case "text", _:
                yield block.text
            case "image", _Source(type="base64") as source:
                yield Image.at(f"data:{source.media_type};base64,{source.data}")
            case "image", _Source(type="url") as source:
                yield Image.at(source.url)
            case "document", _Source(type="text" | "content") as source:
                yield from _parts(source.data or source.content, field)
            case "search_result", str(source):
                yield from (source, *_parts(block.content, field))
            case "tool_reference", _:
                yield block.tool_name
            case kind, source:
                detail = f" with a {source.type} source" if isinstance(source, _Source) else ""
                raise BadRequest(f"`{field}`: {kind} blocks{detail} are not supported", param=field)
