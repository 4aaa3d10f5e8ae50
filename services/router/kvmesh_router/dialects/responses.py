"""OpenAI's Responses API: its replies and errors."""

import itertools
import time

import msgspec
from msgspec import Raw, Struct

from kvmesh.errors import ApiError
from kvmesh_router.decoding import decode
from kvmesh_router.dialects.chat_reply import Block, BlockReply
from kvmesh_router.dialects.dialect import Dialect, Reply, event
from kvmesh_router.dialects.responses_request import ResponsesRequest, offered, translate
from kvmesh_router.task import ClientRequest

Json = dict[str, object]


class _Echo(Struct):
    """The fields of a request that its response repeats."""

    instructions: Raw = Raw(b"null")
    max_output_tokens: Raw = Raw(b"null")
    metadata: Raw = Raw(b"null")
    temperature: Raw = Raw(b"null")
    top_p: Raw = Raw(b"null")
    parallel_tool_calls: bool | None = None
    tool_choice: object = None
    tools: list[Raw] | None = None


class _FreeText(Struct):
    input: str


def _error(error: ApiError) -> Json:
    if overflow := error.overflow:
        message = (
            "Your input exceeds the context window of this model. Please adjust your input and try again. "
            f"It has {overflow.tokens} tokens, and the maximum context length is {overflow.context} tokens."
        )
        return {
            "message": message,
            "type": "invalid_request_error",
            "param": "input",
            "code": "context_length_exceeded",
        }
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = "invalid_api_key" if error.status == 401 else None
    return {"message": error.message, "type": kind, "param": error.param, "code": code}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _free_text(block: Block) -> str:
    try:
        return msgspec.json.decode(block.text, type=_FreeText).input
    except msgspec.DecodeError, RecursionError:
        return block.text


class ResponsesReply(BlockReply):
    def __init__(self, request: ResponsesRequest, echo: _Echo) -> None:
        super().__init__(request.model, stream=bool(request.stream))
        self._echo = echo
        self._tools = {each.tool.function.name: each for each in offered(request)}
        self._created = int(time.time())
        self._numbers = itertools.count()
        self._started = False

    def _send(self, kind: str, **fields: object) -> None:
        if not self._started:
            self._started = True
            self._send("created", response=self._response("in_progress"))
            self._send("in_progress", response=self._response("in_progress"))
        if self.stream:
            self._unsent.append(event(f"response.{kind}", sequence_number=next(self._numbers), **fields))

    def _send_about(self, block: Block, kind: str, **fields: object) -> None:
        self._send(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _response(self, status: str, **fields: object) -> Json:
        echo = self._echo
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self._model or self._reading.model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **msgspec.structs.asdict(echo),
            "parallel_tool_calls": echo.parallel_tool_calls is not False,
            "tool_choice": echo.tool_choice or "auto",
            "tools": echo.tools or [],
            **fields,
        }

    def _takes_free_text(self, block: Block) -> bool:
        return block.name in self._tools and self._tools[block.name].free_text

    def _item_id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "ctc" if self._takes_free_text(block) else "fc"}[block.kind]
        return f"{prefix}_{self._id}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        content = [_part(block)] if block.pieces else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": content}
        tool = self._tools.get(block.name)
        item |= {"call_id": block.call_id, "name": tool.name if tool else block.name}
        if tool and tool.namespace:
            item["namespace"] = tool.namespace
        if self._takes_free_text(block):
            return {**item, "type": "custom_tool_call", "input": _free_text(block)}
        return {**item, "type": "function_call", "arguments": block.text}

    def _finished_item(self, block: Block) -> Json:
        cut_off = block is self._blocks[-1] and self._reading.finish_reason == "length"
        return self._item(block, "incomplete" if cut_off else "completed")

    def _opened(self, block: Block) -> None:
        self._send("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            self._send_about(block, "content_part.added", content_index=0, part=_part(block))

    def _extended(self, block: Block, piece: str) -> None:
        if block.kind == "reasoning":
            self._send_about(block, "reasoning_text.delta", content_index=0, delta=piece)
        elif block.kind == "text":
            self._send_about(block, "output_text.delta", content_index=0, delta=piece, logprobs=[])
        elif not self._takes_free_text(block):
            self._send_about(block, "function_call_arguments.delta", delta=piece)

    def _closed(self, block: Block) -> None:
        if block.kind == "reasoning":
            self._send_about(block, "reasoning_text.done", content_index=0, text=block.text)
        elif block.kind == "text":
            self._send_about(block, "output_text.done", content_index=0, text=block.text, logprobs=[])
        elif self._takes_free_text(block):
            # The text is known only once the JSON around it is whole.
            self._send_about(block, "custom_tool_call_input.delta", delta=_free_text(block))
            self._send_about(block, "custom_tool_call_input.done", input=_free_text(block))
        else:
            self._send_about(block, "function_call_arguments.done", arguments=block.text)
        if block.kind != "call":
            self._send_about(block, "content_part.done", content_index=0, part=_part(block))
        self._send("output_item.done", output_index=block.index, item=self._finished_item(block))

    def heartbeat(self) -> bytes:
        # A comment would not do: agents time the gaps between events.
        self._send("in_progress", response=self._response("in_progress"))
        return self._flush()

    def end(self) -> bytes:
        counts, cut_off = self._reading.counts, self._reading.finish_reason == "length"
        status = "incomplete" if cut_off else "completed"
        response = self._response(
            status,
            output=list(map(self._finished_item, self._blocks)),
            incomplete_details={"reason": "max_output_tokens"} if cut_off else None,
            usage={
                "input_tokens": counts.prompt,
                "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
                "output_tokens": counts.generated,
                # The engine does not count them apart.
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": counts.prompt + counts.generated,
            },
        )
        self._close_last()
        self._send(status, response=response)
        return self._flush() if self.stream else msgspec.json.encode(response)

    def failure(self, error: ApiError) -> bytes:
        worded = _error(error)
        code = worded["code"] or ("invalid_prompt" if error.status < 500 else "server_error")
        self._send("failed", response=self._response("failed", error={"code": code, "message": worded["message"]}))
        return self._flush()


def _read(body: bytes, tenant: bytes) -> tuple[ClientRequest, Reply]:
    request = decode(body, ResponsesRequest)
    return translate(request).parsed(tenant), ResponsesReply(request, decode(body, _Echo))


RESPONSES = Dialect(_read, lambda error: msgspec.json.encode({"error": _error(error)}))
