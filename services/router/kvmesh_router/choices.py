"""Joins the replies to a request's tasks into one reply with several choices."""

from typing import Any

import msgspec

Json = dict[str, Any]


class Choices:
    """Tasks run one after another, so `n` choices take one slot and compute their prompt once."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._index = -1
        self._first: Json = {}
        self._first_of_prompt = True
        self._counted = self._usage = (0, 0, 0)

    def begin(self, *, first_of_prompt: bool) -> None:
        self._index += 1
        self._first_of_prompt = first_of_prompt
        self._counted = self._usage

    def _merge(self, data: bytes) -> Json:
        reply: Json = msgspec.json.decode(data)
        self._first = self._first or reply
        reply["id"] = self._first.get("id")
        for choice in reply["choices"]:
            choice["index"] = self._index
        if usage := reply.get("usage"):
            prompt, cached, generated = self._counted
            if self._first_of_prompt:
                prompt += usage["prompt_tokens"]
                cached += usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
            generated += usage["completion_tokens"]
            self._usage = prompt, cached, generated
            usage.update(prompt_tokens=prompt, completion_tokens=generated, total_tokens=prompt + generated)
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return reply

    def relay_events(self, events: bytes) -> bytes:
        if self._count == 1:
            return events
        replies = (self._merge(event.removeprefix(b"data: ")) for event in events.split(b"\n\n") if event)
        # The chunk that only carries usage comes once, at the very end.
        kept = (reply for reply in replies if reply["choices"] or self._index == self._count - 1)
        return b"".join(b"data: " + msgspec.json.encode(reply) + b"\n\n" for reply in kept)

    def relay_object(self, data: bytes) -> bytes:
        """Empty until the last task's reply."""
        if self._count == 1:
            return data
        reply = self._merge(data)
        if reply is not self._first:
            self._first["choices"] += reply["choices"]
            self._first["usage"] = reply.get("usage")
        return msgspec.json.encode(self._first) if self._index == self._count - 1 else b""
