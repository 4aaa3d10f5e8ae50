"""Checks a request in one of the engine's own shapes and splits it into tasks, one for each choice.

Values are passed on byte for byte.
"""

from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from kvmesh.errors import BadRequest
from kvmesh.prefix import digest
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router import limits, volatile
from kvmesh_router.decoding import decode
from kvmesh_router.task import ClientRequest, Scope, Task
from kvmesh_router.transcript import Transcript

Choices = Annotated[int, Meta(ge=1, le=limits.MOST_CHOICES)]
TokenLimit = Annotated[float, Meta(ge=-1)]


class Address(Struct, kw_only=True):
    model: str | None = None
    cache_salt: str | None = None


class _Typed(Struct):
    type: str


class _Invocation(Struct):
    arguments: object = None


class _Call(_Typed):
    function: _Invocation | None = None


class _Message(Struct):
    role: str
    content: str | list[_Typed] | None = None
    tool_calls: list[_Call] | None = None


class _Options(Address, kw_only=True):
    """The fields that the engine would misread, or refuse without naming them."""

    stream: bool | None = None
    stream_options: dict[str, Raw] | None = None
    n: Choices | None = None
    n_cmpl: Choices | None = None
    seed: int | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | Annotated[list[str], Meta(max_length=limits.MOST_STOPS)] | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    response_format: dict[str, Raw] | None = None
    grammar: str | None = None


class _Chat(_Options):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=limits.MOST_MESSAGES)]
    tools: Annotated[list[_Typed], Meta(max_length=limits.MOST_TOOLS)] | None = None


class _Completion(_Options):
    prompt: str | Annotated[list[int | str | list[int | str]], Meta(min_length=1)]


class _NativeCompletion(_Options):
    # An object is a prompt with media.
    prompt: str | dict[str, Raw] | Annotated[list[int | str | dict[str, Raw] | list[int | str]], Meta(min_length=1)]


class _Infill(_Options):
    input_prefix: Raw
    input_suffix: Raw


_SHAPES: dict[int, type[Address]] = {
    pb.ENDPOINT_CHAT: _Chat,
    pb.ENDPOINT_COMPLETION: _Completion,
    pb.ENDPOINT_NATIVE_COMPLETION: _NativeCompletion,
    pb.ENDPOINT_INFILL: _Infill,
}


def _check_strings(options: _Options, fields: dict[str, Raw]) -> None:
    """Those that the engine parses in their turn."""
    limits.check_grammar(options.grammar or "")
    for name in ("tools", "response_format", "json_schema"):
        if name in fields:
            limits.check_schemas(bytes(fields[name]), f"`{name}`")
    for message in options.messages if isinstance(options, _Chat) else ():
        for call in message.tool_calls or ():
            if call.function and isinstance(call.function.arguments, str):
                limits.check_json(call.function.arguments.encode(), "a tool call's `arguments`")


def parse(body: bytes, endpoint: pb.Endpoint.ValueType, tenant: bytes) -> ClientRequest:
    # A translation can be longer than what the client sent.
    limits.check_size(len(body))
    options = decode(body, _SHAPES.get(endpoint, Address))
    scope = Scope(tenant, digest(options.cache_salt.encode()) if options.cache_salt else b"")
    if not isinstance(options, _Options):
        return ClientRequest.of(Task(endpoint, False, options.model, scope, body))
    fields = decode(body, dict[str, Raw])
    _check_strings(options, fields)
    choices, stream, seed = options.n_cmpl or options.n or 1, bool(options.stream), options.seed
    prompts: list[Raw | None] = [None]
    transcript, context = None, (bytes([endpoint]), scope.tenant, scope.salt)
    if isinstance(options, _Chat):
        messages = options.messages
        if volatile.may_occur(body):
            fields["messages"] = volatile.steady(fields["messages"])
            body, messages = msgspec.json.encode(fields), decode(bytes(fields["messages"]), list[_Message])
        transcript = Transcript.of_chat(context, fields, [message.role for message in messages])
    elif isinstance(options, _Completion | _NativeCompletion):
        transcript = Transcript.of_completion(context, fields)
        # As llama-server reads it: a list with a token id is one prompt, any other list is several.
        if isinstance(options.prompt, list) and not any(isinstance(item, int) for item in options.prompt):
            if len(options.prompt) > limits.MOST_PROMPTS:
                raise BadRequest(f"`prompt` lists more than {limits.MOST_PROMPTS:,} prompts", param="prompt")
            prompts = list(decode(bytes(fields["prompt"]), list[Raw]))
    if prompts == [None] and choices == 1:
        return ClientRequest.of(Task(endpoint, stream, options.model, scope, body, transcript))

    def task(prompt: Raw | None, choice: int) -> Task:
        changed: dict[str, object] = {"prompt": prompt} if prompt else {}
        # With one seed every choice would be the same.
        if seed is not None and seed >= 0:
            changed["seed"] = seed + choice
        return Task(endpoint, stream, options.model, scope, msgspec.json.encode(fields | changed), None, choice == 0)

    tasks = (task(prompt, choice) for prompt in prompts for choice in range(choices))
    return ClientRequest(stream, len(prompts) * choices, tasks)
