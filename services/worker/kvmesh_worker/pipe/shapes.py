"""A reply in the JSON that llama-server would give for the request's endpoint, streamed or whole."""

import secrets
import time
from dataclasses import dataclass

import msgspec

from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker.engine import Request, Usage
from kvmesh_worker.llama.replies import Json, timings


@dataclass(frozen=True)
class Ending:
    # "eos", "word" or "limit".
    kind: str
    word: str = ""
    # Tokens in the slot afterwards.
    held: int = 0


class Reply:
    def __init__(self, request: Request, model: str, *, streams_usage: bool) -> None:
        self._request = request
        self._stream, self._timed = request.flag("stream"), request.flag("timings_per_token")
        self._streams_usage = streams_usage
        self._native = request.endpoint == pb.ENDPOINT_NATIVE_COMPLETION
        kind = "text_completion" if not request.chat else "chat.completion" + ".chunk" * self._stream
        self._head = {"id": f"chatcmpl-{secrets.token_hex(16)}", "object": kind, "created": int(time.time())}
        self._head["model"] = model
        self._begun = False
        # What has not been sent yet.
        self._texts: list[str] = []
        self._tokens: list[int] = []

    def add(self, token: int, text: str, usage: Usage) -> bytes:
        """Returns the events that are due, if any. `usage` is that of the request so far."""
        self._texts.append(text)
        self._tokens.append(token)
        return self._flush(usage) if self._stream and (text or not self._begun) else b""

    def _flush(self, usage: Usage) -> bytes:
        text, tokens, events = "".join(self._texts), self._tokens, []
        self._texts, self._tokens = [], []
        if self._native:
            counts = {"tokens_predicted": usage.generated, "tokens_evaluated": usage.reused + usage.computed}
            events.append({"index": 0, "content": text, "tokens": tokens, "stop": False, **counts})
        else:
            if self._request.chat and not self._begun:
                events.append(self._choice(delta={"role": "assistant", "content": None}))
            if text:
                events.append(self._choice(delta={"content": text}) if self._request.chat else self._choice(text=text))
        self._begun = True
        return _events([{**event, "timings": timings(usage)} for event in events] if self._timed else events)

    def _choice(self, finish_reason: str | None = None, **content: object) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return {"choices": [choice], **self._head}

    def end(self, text: str, ending: Ending, usage: Usage) -> bytes:
        self._texts.append(text)
        earlier = self._flush(usage) if self._stream and (text or self._tokens or not self._begun) else b""
        last = self._native_end(ending, usage) if self._native else self._openai_end(ending, usage)
        last[-1]["timings"] = timings(usage)
        chosen = msgspec.json.decode(self._request.fields.get("response_fields", b"null")) if self._native else None
        if chosen and isinstance(chosen, list):
            last = [{name: value for name, value in last[-1].items() if name in (*chosen, "timings", "stop")}]
        return earlier + _events(last) if self._stream else msgspec.json.encode(last[-1])

    def _native_end(self, ending: Ending, usage: Usage) -> list[Json]:
        reply = {
            "index": 0,
            "content": "".join(self._texts),
            "tokens": self._tokens if self._request.flag("return_tokens") else [],
            "stop": True,
            "model": self._head["model"],
            "tokens_predicted": usage.generated,
            "tokens_evaluated": usage.reused + usage.computed,
            "truncated": False,
            "stop_type": ending.kind,
            "stopping_word": ending.word,
            "tokens_cached": ending.held,
        }
        return [reply]

    def _openai_end(self, ending: Ending, usage: Usage) -> list[Json]:
        reason, text = "length" if ending.kind == "limit" else "stop", "".join(self._texts)
        counts = {
            "completion_tokens": usage.generated,
            "prompt_tokens": usage.reused + usage.computed,
            "total_tokens": usage.reused + usage.computed + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.reused},
        }
        if not self._request.chat:
            return [{**self._choice(reason, text=text), "usage": counts}]
        if not self._stream:
            return [{**self._choice(reason, message={"role": "assistant", "content": text}), "usage": counts}]
        closing = self._choice(reason, delta={})
        return [closing, {"choices": [], **self._head, "usage": counts}] if self._streams_usage else [closing]


def _events(events: list[Json]) -> bytes:
    return b"".join(b"data: " + msgspec.json.encode(event) + b"\n\n" for event in events)
