"""Checks an OpenAI request and splits it into tasks, one for each choice. Values are passed on byte for byte."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from kvmesh.errors import BadRequest
from kvmesh_router.transcript import Transcript

MOST_CHOICES = 128

T = TypeVar("T")
Choices = Annotated[int, Meta(ge=1, le=MOST_CHOICES)]
TokenLimit = Annotated[float, Meta(ge=-1)]


class _Typed(Struct):
    type: str


class _Message(Struct):
    role: str
    content: str | list[_Typed] | None = None
    tool_calls: list[_Typed] | None = None


class _Options(Struct, kw_only=True):
    """The fields that the engine would misread, or refuse without naming them."""

    model: str | None = None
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
    stop: str | list[str] | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    response_format: dict[str, Raw] | None = None


class _Chat(_Options):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[_Typed] | None = None


class _Completion(_Options):
    prompt: str | Annotated[list[int | str | list[int | str]], Meta(min_length=1)]


@dataclass(frozen=True)
class Task:
    """What one worker is asked for: one choice for one prompt."""

    chat: bool
    stream: bool
    model: str | None
    body: bytes
    # None for one of several choices, each of whose replies must be kept.
    transcript: Transcript | None
    first_of_prompt: bool = True


@dataclass(frozen=True)
class ClientRequest:
    stream: bool
    choices: int
    # Made one at a time, since each repeats the body.
    tasks: Iterator[Task]


def parse(body: bytes, *, chat: bool) -> ClientRequest:
    body = body.removeprefix(codecs.BOM_UTF8)
    options = _decode(body, _Chat) if chat else _decode(body, _Completion)
    fields = _decode(body, dict[str, Raw])
    choices, stream = options.n_cmpl or options.n or 1, bool(options.stream)
    prompts: list[Raw | None] = [None]
    if isinstance(options, _Chat):
        transcript = Transcript.of_chat(fields, [message.role for message in options.messages])
    else:
        transcript = Transcript.of_completion(fields)
        # As llama-server reads it: a list with a token id is one prompt, any other list is several.
        if isinstance(options.prompt, list) and not any(isinstance(item, int) for item in options.prompt):
            prompts = list(_decode(bytes(fields["prompt"]), list[Raw]))
    if prompts == [None] and choices == 1:
        return ClientRequest(stream, 1, iter([Task(chat, stream, options.model, body, transcript)]))

    def task(prompt: Raw | None, choice: int) -> Task:
        changed: dict[str, object] = {"prompt": prompt} if prompt else {}
        # With one seed every choice would be the same.
        if options.seed is not None and options.seed >= 0:
            changed["seed"] = options.seed + choice
        return Task(chat, stream, options.model, msgspec.json.encode(fields | changed), None, choice == 0)

    tasks = (task(prompt, choice) for prompt in prompts for choice in range(choices))
    return ClientRequest(stream, len(prompts) * choices, tasks)


def _decode(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        path = re.search(r"at `\$\.([^`]*)`", str(error))
        missing = re.search(r"required field `([^`]*)`", str(error))
        field = ".".join(found[1] for found in (path, missing) if found)
        cause = str(error).partition(" - at ")[0]
        raise BadRequest(f"`{field}`: {cause}" if field else f"the body: {cause}", param=field or None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise BadRequest("the body is nested too deeply") from None
