"""Reads llama-server's replies: their counts, their errors, and a stream as the single object that it stands for."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec

from kvmesh.errors import BadGateway, EngineRefusal
from kvmesh_worker.engine import EngineDown, Usage

Json = dict[str, Any]


def decode(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data, type=Json)
    except msgspec.DecodeError, UnicodeDecodeError:
        raise BadGateway("the engine's reply is not a JSON object") from None


def usage_of(reply: Json) -> Usage:
    try:
        timings = reply["timings"]
        return Usage(
            reused=timings["cache_n"],
            computed=timings["prompt_n"],
            compute_seconds=timings["prompt_ms"] / 1000,
            generated=timings["predicted_n"],
            generate_seconds=timings["predicted_ms"] / 1000,
        )
    except KeyError, TypeError:
        raise BadGateway("the engine's reply has no timings") from None


def _timed(phase: str, tokens: int, seconds: float) -> Json:
    rates = {"per_token_ms": 1000 * seconds / max(1, tokens), "per_second": tokens / (seconds or 1)}
    return {f"{phase}_{name}": value for name, value in {"n": tokens, "ms": 1000 * seconds, **rates}.items()}


def timings(usage: Usage) -> Json:
    """The reverse of `usage_of`."""
    prompt = _timed("prompt", usage.computed, usage.compute_seconds)
    return {"cache_n": usage.reused, **prompt, **_timed("predicted", usage.generated, usage.generate_seconds)}


def recount(reply: Json, total: Usage) -> bytes:
    """The reply with the prompt counts of its whole request."""
    reply["timings"].update(_timed("prompt", total.computed, total.compute_seconds), cache_n=total.reused)
    if details := (reply.get("usage") or {}).get("prompt_tokens_details"):
        details["cached_tokens"] = total.reused
    return msgspec.json.encode(reply)


def _status_of(reply: Json) -> int:
    match reply:
        case {"error": {"code": int(code)}} if 400 <= code < 600:
            return code
    return 500


async def events(stream: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The JSON of each server-sent event. It ends normally only if the engine said [DONE], or natively "stop"."""
    unfinished, done = b"", False
    async for data in stream:
        *finished, unfinished = (unfinished + data).split(b"\n\n")
        for event in finished:
            if event.startswith(b'data: {"error"'):
                raise EngineRefusal(_status_of(decode(event[6:])), event[6:])
            if event.startswith(b"data: {"):
                done = b'"stop":true' in event
                yield event[6:]
            elif event == b"data: [DONE]":
                done = True
            elif not event.startswith(b":"):
                raise BadGateway("the engine's stream is not JSON events")
    if not done:
        raise EngineDown("the engine's stream broke off")


def join_stream(chunks: list[Json], *, chat: bool) -> Json:
    """What the engine would have answered without `stream`. The chunks must include usage."""
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    reply = {**chunks[-1], "object": "chat.completion" if chat else "text_completion"}
    if not chat:
        return {**reply, "choices": [{**choices[-1], "text": "".join(choice["text"] for choice in choices)}]}
    deltas = [choice["delta"] for choice in choices]
    message: Json = {"role": "assistant", "content": "".join(delta.get("content") or "" for delta in deltas)}
    if reasoning := "".join(delta.get("reasoning_content") or "" for delta in deltas):
        message["reasoning_content"] = reasoning
    calls: dict[int, Json] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls") or ()):
        call = calls.setdefault(part["index"], {"type": "function", "function": {"name": "", "arguments": ""}})
        function = part.get("function", {})
        call["function"]["name"] = function.get("name") or call["function"]["name"]
        call["function"]["arguments"] += function.get("arguments", "")
        if part.get("id"):
            call["id"] = part["id"]
    if calls:
        message["tool_calls"] = list(calls.values())
    return {**reply, "choices": [{"finish_reason": choices[-1]["finish_reason"], "index": 0, "message": message}]}
