"""A model's chat template, run as the transformers library runs it, in Jinja's sandbox. Blocking."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, NoReturn

import jinja2
import msgspec
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvmesh.errors import BadRequest, SetupError
from kvmesh_worker.pipe.settings import convert, lacking
from kvmesh_worker.pipe.vocabulary import Vocabulary

_LLAMA3_TOKENS = ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
_LLAMA3 = (
    "<|begin_of_text|>{% for message in messages %}"
    "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n{{ message.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
# Models of that family sometimes spell these out.
_LLAMA3_STOPS = ("<|eot_id|>", "<|end_of_text|>", "<|start_header_id|>")
_PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}:"
    "{{ '' if message.content[:1].isspace() else ' ' }}{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_PLAIN_STOPS = ("\nUser:", "\nSystem:")


class _Chat(msgspec.Struct):
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class _Generation(Extension):
    """Some templates mark the assistant's text with this tag, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _own_source(vocabulary: Vocabulary) -> str:
    if (file := vocabulary.folder / "chat_template.jinja").exists():
        return file.read_text("utf-8-sig", errors="replace")
    match vocabulary.settings.get("chat_template") or vocabulary.read("chat_template.json").get("chat_template"):
        case str(source):
            return source
        case list(several):
            return str(next((each["template"] for each in several if each.get("name") == "default"), ""))
    return ""


def _message(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content") or ""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise lacking("messages", "images, sound or files")
        content = "\n".join(str(part.get("text", "")) for part in content)
    if not isinstance(content, str):
        raise BadRequest("a message's content must be a string or a list of parts", param="messages")
    for call in message.get("tool_calls") or ():
        # Templates expect them decoded.
        with suppress(msgspec.DecodeError, KeyError, TypeError):
            call["function"]["arguments"] = msgspec.json.decode(call["function"]["arguments"])
    return {
        **message,
        "role": "system" if message.get("role") == "developer" else message.get("role"),
        "content": content,
    }


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary) -> None:
        llama3 = all(token in vocabulary.added for token in _LLAMA3_TOKENS)
        self.source = _own_source(vocabulary) or (_LLAMA3 if llama3 else _PLAIN)
        # Text that ends a reply.
        self.stops = _PLAIN_STOPS if self.source == _PLAIN else _LLAMA3_STOPS if llama3 else ()
        self._tokens = vocabulary.named
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=self.source != _PLAIN, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
        )
        # Jinja's own escapes for HTML.
        environment.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False, **style})
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"the chat template in {vocabulary.folder}, line {error.lineno}: {error}") from None

    def apply(self, fields: Mapping[str, object]) -> str:
        """As in llama-server, a last message from the assistant is a reply to be continued."""
        chat = convert(fields, _Chat)
        asks = chat.add_generation_prompt is not False
        try:
            messages = list(map(_message, chat.messages))
            begun = messages.pop()["content"] if asks and messages[1:] and messages[-1]["role"] == "assistant" else ""
            values = {**self._tokens, **(chat.chat_template_kwargs or {}), "messages": messages, "tools": None}
            return self._template.render(values, add_generation_prompt=asks) + str(begun)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise BadRequest(f"the chat template refuses these messages: {error}", param="messages") from None
