"""A chat request, as the other APIs are translated to it.

Equal input gives equal bytes, so a conversation's next turn extends its last.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec
from msgspec import Raw, Struct

from kvmesh.errors import BadRequest
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router import engine_request
from kvmesh_router.task import ClientRequest
from kvmesh_router.volatile import without_billing_line

NO_PARAMETERS = Raw(b'{"type":"object","properties":{}}')


class _Url(Struct):
    url: str


class Image(Struct, tag="image_url", tag_field="type"):
    image_url: _Url

    @classmethod
    def at(cls, url: str) -> Image:
        return cls(_Url(url))


class _Text(Struct, tag="text", tag_field="type"):
    text: str


Part = str | Image


class _Invocation(Struct):
    name: str
    arguments: str


class Call(Struct, tag="function", tag_field="type"):
    id: str
    function: _Invocation

    @classmethod
    def of(cls, call_id: str, name: str, arguments: str) -> Call:
        try:
            msgspec.json.decode(arguments, type=Raw)
        except msgspec.DecodeError, RecursionError:
            # A call that was cut off stays in the history, where the engine would refuse it in every later turn.
            arguments = "{}"
        return cls(call_id, _Invocation(name, arguments))


class Message(Struct, omit_defaults=True):
    role: str
    content: str | list[_Text | Image]
    reasoning_content: str = ""
    tool_calls: list[Call] = []
    tool_call_id: str = ""

    @classmethod
    def of(cls, role: str, parts: Iterable[Part], tool_call_id: str = "") -> Message:
        """Text alone becomes one string, whether the client sent it as one or as blocks."""
        if role == "system":
            parts = (without_billing_line(part) if isinstance(part, str) else part for part in parts)
        kept = [part for part in parts if part]
        texts = [part for part in kept if isinstance(part, str)]
        if len(texts) == len(kept):
            return cls(role, ("" if role == "assistant" else "\n\n").join(texts), tool_call_id=tool_call_id)
        return cls(role, [_Text(part) if isinstance(part, str) else part for part in kept], tool_call_id=tool_call_id)

    def parts(self) -> list[Part]:
        if isinstance(self.content, str):
            return [self.content]
        return [part.text if isinstance(part, _Text) else part for part in self.content]


class _Function(Struct):
    name: str
    description: str
    parameters: Raw


class Tool(Struct, tag="function", tag_field="type"):
    function: _Function

    @classmethod
    def of(cls, name: str, description: str | None, parameters: Raw) -> Tool:
        return cls(_Function(name, description or "", parameters if is_given(parameters) else NO_PARAMETERS))


class Settings(Struct, kw_only=True, omit_defaults=True):
    """The fields that every API shares with the engine, or takes from it."""

    model: str | None = None
    stream: bool | None = None
    cache_salt: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    logit_bias: object = None
    ignore_eos: bool | None = None
    chat_template_kwargs: dict[str, object] | None = None


class ChatRequest(Settings):
    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: str | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: int | None = None
    stop: list[str] | None = None
    response_format: dict[str, object] | None = None
    reasoning_effort: str | None = None
    thinking_budget_tokens: int | None = None
    timings_per_token: bool = False

    @classmethod
    def of(cls, settings: Settings, messages: Sequence[Message], tools: list[Tool]) -> ChatRequest:
        shared = {name: getattr(settings, name) for name in Settings.__struct_fields__}
        return cls(**shared, messages=_one_opening(messages), tools=tools)

    def require_tool(self, name: str | None) -> None:
        # The engine cannot be told which tool to call, except by being offered no other.
        self.tools, self.tool_choice = [tool for tool in self.tools if tool.function.name == name], "required"
        if not self.tools:
            raise BadRequest(f"`tool_choice`: no tool is named {name!r}", param="tool_choice")

    def require_schema(self, schema: Raw) -> None:
        self.response_format = {"type": "json_schema", "json_schema": {"schema": schema}}

    def forbid_thinking(self) -> None:
        self.chat_template_kwargs = {"enable_thinking": False, **(self.chat_template_kwargs or {})}

    def parsed(self, tenant: bytes) -> ClientRequest:
        def parse(messages: list[Message]) -> ClientRequest:
            # Unless it streams, the engine repeats the beginning of a reply that the client supplied.
            stream = self.stream or any(message.role == "assistant" for message in messages[-1:])
            body = msgspec.json.encode(msgspec.structs.replace(self, messages=messages, stream=stream or None))
            return engine_request.parse(body, pb.ENDPOINT_CHAT, tenant)

        if not any(message.role == "system" for message in self.messages[1:]):
            return parse(self.messages)
        return replace(parse(self.messages), plainer=lambda: parse(_said_by_the_user(self.messages)))


def is_given(value: Raw) -> bool:
    return bytes(value) not in (b"", b"null")


def _one_opening(messages: Sequence[Message]) -> list[Message]:
    """Joins the system messages at the start, since many templates take only one. Later ones stay where they are."""
    texts = []
    for message in messages:
        if message.role != "system" or not isinstance(message.content, str):
            break
        texts.append(message.content)
    return [*([Message.of("system", texts)] if any(texts) else []), *messages[len(texts) :]]


def _said_by_the_user(messages: Sequence[Message]) -> list[Message]:
    """Keeps later system messages in place as part of the user's turn, for templates that refuse them."""
    turns = [[messages[0]]]
    for message in messages[1:]:
        if (turns[-1][0].role, message.role) in (("user", "system"), ("tool", "system"), ("user", "user")):
            turns[-1].append(message)
        else:
            turns.append([Message.of("user", message.parts()) if message.role == "system" else message])
    return [
        Message.of(first.role, (part for each in (first, *rest) for part in each.parts()), first.tool_call_id)
        if rest
        else first
        for first, *rest in turns
    ]
