"""A request to OpenAI's Responses API, as a chat request."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from kvmesh.errors import BadRequest
from kvmesh_router import limits
from kvmesh_router.dialects.chat_request import Call, ChatRequest, Image, Message, Part, Settings, Tool

# The engine calls only functions, so a tool that takes free text becomes one with a single argument.
_FREE_TEXT = Raw(b'{"type":"object","properties":{"input":{"type":"string"}},"required":["input"]}')


class _Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class _Format(Struct):
    type: str
    schema: Raw = Raw(b"{}")
    definition: str = ""


class _Tool(Struct):
    type: str
    # A namespace's name is repeated in each of its tools.
    name: Annotated[str, Meta(max_length=1024)] = ""
    description: str | None = None
    parameters: Raw = Raw()
    format: _Format | None = None
    tools: list[_Tool] = []


class _Item(Struct):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""
    output: str | list[_Part] | None = None
    tools: list[_Tool] = []


class _Text(Struct):
    format: _Format | None = None


class _Reasoning(Struct):
    effort: str | None = None


class ResponsesRequest(Settings):
    input: str | Annotated[list[_Item], Meta(min_length=1, max_length=limits.MOST_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "required", "none"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    previous_response_id: str | None = None
    conversation: str | dict[str, Raw] | None = None
    background: bool | None = None


@dataclass(frozen=True)
class Offered:
    """A tool as the client named it, and as the model sees it."""

    name: str
    namespace: str | None
    free_text: bool
    tool: Tool


def offered(request: ResponsesRequest) -> list[Offered]:
    # For its newest models Codex sends its tools as an `additional_tools` item.
    added = [] if isinstance(request.input, str) else [tool for item in request.input for tool in item.tools]
    # One too many is enough to be refused.
    return list(islice(_callable([*(request.tools or ()), *added]), limits.MOST_TOOLS + 1))


def _callable(tools: list[_Tool], namespace: str | None = None) -> Iterator[Offered]:
    """Other types of tool are run by OpenAI's servers, and are left out."""
    for tool in tools:
        name = _qualified(namespace, tool.name)
        if tool.type == "namespace":
            yield from _callable(tool.tools, tool.name)
        elif tool.type == "function":
            yield Offered(tool.name, namespace, False, Tool.of(name, tool.description, tool.parameters))
        elif tool.type == "custom":
            grammar = tool.format.definition if tool.format else ""
            description = "\n\n".join(filter(None, (tool.description, grammar)))
            yield Offered(tool.name, namespace, True, Tool.of(name, description, _FREE_TEXT))


def translate(request: ResponsesRequest) -> ChatRequest:
    for name in ("previous_response_id", "conversation", "background"):
        if getattr(request, name):
            raise BadRequest(f"`{name}`: responses are not stored; send the whole conversation as `input`", param=name)
    messages = [Message.of("system", [request.instructions or ""])]
    items = [_Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    messages += (_message(item, f"input[{at}]") for at, item in enumerate(items) if item.type != "additional_tools")
    tools = offered(request)
    chat = ChatRequest.of(request, list(_whole_replies(messages)), [each.tool for each in tools])
    chat.max_tokens, chat.parallel_tool_calls = request.max_output_tokens, request.parallel_tool_calls
    if isinstance(request.tool_choice, _Tool):
        chat.require_tool(_chosen(request.tool_choice, tools))
    else:
        chat.tool_choice = request.tool_choice
    match request.text and request.text.format:
        case _Format(type="json_schema" | "json_object", schema=schema):
            chat.require_schema(Raw(b'{"type":"object"}') if bytes(schema) == b"{}" else schema)
    chat.reasoning_effort = request.reasoning.effort if request.reasoning else None
    if chat.reasoning_effort == "none":
        chat.forbid_thinking()
    return chat


def _qualified(namespace: str | None, name: str | None) -> str:
    return "__".join(filter(None, (namespace, name)))


def _chosen(choice: _Tool, tools: list[Offered]) -> str:
    """The name under which the model sees the tool. One outside any namespace comes first."""
    if choice.type not in ("function", "custom"):
        raise BadRequest(f"`tool_choice`: the type {choice.type} is not supported", param="tool_choice")
    return min((each.tool.function.name for each in tools if each.name == choice.name), key=len, default=choice.name)


def _whole_replies(messages: list[Message]) -> Iterator[Message]:
    """One reply's reasoning, text and calls are separate items, but one chat message."""
    for is_reply, group in groupby(messages, lambda each: each.role == "assistant" and isinstance(each.content, str)):
        if not is_reply:
            yield from group
            continue
        items = list(group)
        text, thoughts = "".join(str(each.content) for each in items), "".join(each.reasoning_content for each in items)
        yield Message("assistant", text, thoughts, [call for each in items for call in each.tool_calls])


def _message(item: _Item, field: str) -> Message:
    match item.type:
        case "message" if item.role:
            return Message.of("system" if item.role == "developer" else item.role, _parts(item.content, field))
        case "message":
            raise BadRequest(f"`{field}.role`: a message needs a role", param=f"{field}.role")
        case "reasoning":
            thoughts = (part for part in _parts(item.content or item.summary, field) if isinstance(part, str))
            return Message("assistant", "", reasoning_content="".join(thoughts))
        case "function_call" | "custom_tool_call":
            free = item.type == "custom_tool_call"
            arguments = msgspec.json.encode({"input": item.input}).decode() if free else item.arguments
            call = Call.of(item.call_id or "", _qualified(item.namespace, item.name), arguments)
            return Message("assistant", "", tool_calls=[call])
        case "function_call_output" | "custom_tool_call_output":
            return Message.of("tool", _parts(item.output, field), item.call_id or "")
    raise BadRequest(f"`{field}`: {item.type} items are not supported", param=field)


def _parts(content: str | list[_Part] | None, field: str) -> Iterator[Part]:
    for part in content if isinstance(content, list) else [_Part("text", content or "")]:
        if part.type.endswith("text") or part.type == "refusal":
            yield part.text or part.refusal
        elif part.type == "input_image" and part.image_url:
            yield Image.at(part.image_url)
        else:
            raise BadRequest(
                f"`{field}`: only text and images with `image_url` are supported, not {part.type}", param=field
            )
