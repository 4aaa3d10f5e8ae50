"""From requests to tokens, and the questions that llama-server answers about them. The work is done in threads."""

from collections.abc import Mapping

import msgspec

from kvmesh.errors import BadRequest
from kvmesh.prefix import Tokens
from kvmesh.tasks import in_thread
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker.engine import Request
from kvmesh_worker.pipe.settings import convert, lacking
from kvmesh_worker.pipe.template import ChatTemplate
from kvmesh_worker.pipe.vocabulary import Vocabulary

_Content = str | list[int | str]
_OTHER_ENDPOINTS = {
    pb.ENDPOINT_INFILL: "infill",
    pb.ENDPOINT_EMBEDDINGS: "embeddings",
    pb.ENDPOINT_NATIVE_EMBEDDINGS: "embeddings",
    pb.ENDPOINT_RERANK: "reranking",
}


class _Completion(msgspec.Struct):
    prompt: _Content | dict[str, msgspec.Raw] = ""


class _Tokenize(msgspec.Struct):
    content: _Content = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(msgspec.Struct):
    tokens: list[int] = []


class Prompts:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate, size: int) -> None:
        """The engine takes token ids below `size`."""
        self.vocabulary = vocabulary
        self.template = template
        self.size = size

    async def _apply(self, fields: Mapping[str, object]) -> str:
        return await in_thread(self.template.apply, fields)

    async def _encode(self, texts: list[str]) -> list[list[int]]:
        return await in_thread(self.vocabulary.encode, texts)

    async def render(self, request: Request) -> Tokens:
        if feature := _OTHER_ENDPOINTS.get(request.endpoint):
            raise BadRequest(f"this engine does not support {feature}")
        if request.chat:
            tokens = await self.vocabulary.specials.render(request, self._apply, self._encode)
            return await in_thread(lambda: self._checked(tokens.ids(), "messages"))
        return await in_thread(self._completion, request.fields)

    def _completion(self, fields: Mapping[str, object]) -> Tokens:
        if isinstance(prompt := convert(fields, _Completion).prompt, dict):
            raise lacking("prompt", "images or sound")
        return self._checked(self._mixed(prompt, opening=True), "prompt")

    def _checked(self, ids: list[int], param: str) -> Tokens:
        if ids and not 0 <= min(ids) <= max(ids) < self.size:
            raise BadRequest(f"`{param}` has a token id that is not among the model's {self.size}", param=param)
        return Tokens.of(ids)

    def _mixed(self, content: _Content, *, opening: bool) -> list[int]:
        ids = []
        for at, item in enumerate([content] if isinstance(content, str) else content):
            ids += [item] if isinstance(item, int) else self.vocabulary.encode([item], opening=opening and not at)[0]
        return ids

    async def of_chat(self, fields: Mapping[str, object]) -> Tokens:
        """For our own samples: a special token's text in a message becomes that token."""
        return Tokens.of((await self._encode([await self._apply(fields)]))[0])

    async def answer(self, path: str, fields: Mapping[str, object]) -> bytes:
        if path == "/apply-template":
            return msgspec.json.encode({"prompt": await self._apply(fields)})
        if path == "/detokenize":
            return await in_thread(self._detokenize, fields)
        asked = await in_thread(convert, fields, _Tokenize)
        if asked.parse_special:
            ids = await in_thread(self._mixed, asked.content, opening=asked.add_special)
        elif isinstance(asked.content, str):
            literal = await self.vocabulary.specials.tokenize(asked.content, self._encode)
            ids = self._mixed("", opening=asked.add_special) + literal.ids()
        else:
            raise lacking("content", "a list as `content` when `parse_special` is false")
        return msgspec.json.encode({"tokens": await in_thread(self._pieces, ids) if asked.with_pieces else ids})

    def _detokenize(self, fields: Mapping[str, object]) -> bytes:
        ids = self._checked(convert(fields, _Detokenize).tokens, "tokens").ids()
        return msgspec.json.encode({"content": b"".join(map(self.vocabulary.piece, ids)).decode(errors="replace")})

    def _pieces(self, ids: list[int]) -> list[dict[str, object]]:
        def readable(piece: bytes) -> str | list[int]:
            try:
                return piece.decode()
            except UnicodeDecodeError:
                return list(piece)

        return [{"id": id, "piece": readable(self.vocabulary.piece(id))} for id in self._checked(ids, "content").ids()]
