"""Anthropic's Messages API: its replies and errors."""

import msgspec

from kvmesh.errors import ApiError
from kvmesh_router.decoding import decode
from kvmesh_router.dialects.chat_reply import Block, BlockReply
from kvmesh_router.dialects.dialect import Dialect, Enough, Reply, event
from kvmesh_router.dialects.messages_request import MessagesRequest, translate
from kvmesh_router.task import ClientRequest

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Some clients drop a thinking block that has no signature. Nothing checks this one.
_SIGNATURE = "kvmesh"


def _error(error: ApiError) -> dict[str, str]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    if overflow := error.overflow:
        return {
            "type": kind,
            "message": f"prompt is too long: {overflow.tokens} tokens > {overflow.context - 1} maximum",
        }
    return {"type": kind, "message": error.message}


def _content(block: Block) -> dict[str, object]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.pieces else ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        arguments = msgspec.json.decode(block.text, type=dict[str, msgspec.Raw])
    except msgspec.DecodeError, RecursionError:
        # They have not begun, or max_tokens cut them off.
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


class MessagesReply(BlockReply):
    def __init__(self, request: MessagesRequest) -> None:
        super().__init__(request.model, stream=bool(request.stream))
        self._stops = request.stop_sequences or []
        self._stopped_by: str | None = None
        # Text that may be the beginning of a stop sequence.
        self._withheld = ""

    def _add_text(self, piece: str) -> None:
        text, self._withheld = self._withheld + piece, ""
        if met := [stop for stop in self._stops if stop in text]:
            self._stopped_by = min(met, key=lambda stop: text.index(stop) + len(stop))
            self._add("text", text.partition(self._stopped_by)[0])
            raise Enough
        if self._stops:
            starts = range(max(0, len(text) - max(map(len, self._stops))), len(text))
            end = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
            text, self._withheld = text[:end], text[end:]
        self._add("text", text)

    def _end_text(self) -> None:
        self._add("text", self._withheld)
        self._withheld = ""

    def _usage(self) -> dict[str, int]:
        counts = self._reading.counts
        return {
            "input_tokens": counts.computed,
            "cache_read_input_tokens": counts.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.generated,
        }

    def _message(self, content: list[dict[str, object]], stop: dict[str, str | None]) -> dict[str, object]:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant"}
        return {**head, "model": self._model or self._reading.model, "content": content, **stop, "usage": self._usage()}

    def _start(self) -> None:
        message = self._message([], {"stop_reason": None, "stop_sequence": None})
        self._unsent.append(event("message_start", message=message))

    def _opened(self, block: Block) -> None:
        if not block.index:
            self._start()
        self._unsent.append(event("content_block_start", index=block.index, content_block=_content(block)))

    def _extended(self, block: Block, piece: str) -> None:
        kind, name = _DELTAS[block.kind]
        self._unsent.append(event("content_block_delta", index=block.index, delta={"type": kind, name: piece}))

    def _closed(self, block: Block) -> None:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            self._unsent.append(event("content_block_delta", index=block.index, delta=delta))
        self._unsent.append(event("content_block_stop", index=block.index))

    def heartbeat(self) -> bytes:
        return event("ping")

    def end(self) -> bytes:
        self._end_text()
        reason = "stop_sequence" if self._stopped_by else _STOP_REASONS.get(self._reading.finish_reason, "end_turn")
        stop = {"stop_reason": reason, "stop_sequence": self._stopped_by}
        if not self.stream:
            return msgspec.json.encode(self._message(list(map(_content, self._blocks)), stop))
        if not self._blocks:
            self._start()
        self._close_last()
        return self._flush() + event("message_delta", delta=stop, usage=self._usage()) + event("message_stop")

    def failure(self, error: ApiError) -> bytes:
        return event("error", error=_error(error))


def _read(body: bytes, tenant: bytes) -> tuple[ClientRequest, Reply]:
    request = decode(body, MessagesRequest)
    return translate(request).parsed(tenant), MessagesReply(request)


MESSAGES = Dialect(_read, lambda error: msgspec.json.encode({"type": "error", "error": _error(error)}))
