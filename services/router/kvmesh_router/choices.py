"""Joins the replies to a request's tasks into one reply with several choices."""

from typing import Any

import msgspec

from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router.task import Task

Json = dict[str, Any]


class Choices:
    """Tasks run one after another, so `n` choices take one slot and compute their prompt once."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._index = -1
        self._first: Json = {}
        self._first_of_prompt = True
        self._stream = self._native = False
        self._native_replies: list[Json] = []
        self._counted = self._usage = (0, 0, 0)

    def begin(self, task: Task) -> None:
        self._index += 1
        self._first_of_prompt, self._stream = task.first_of_prompt, task.stream
        self._native = task.endpoint in (pb.ENDPOINT_NATIVE_COMPLETION, pb.ENDPOINT_INFILL)
        self._counted = self._usage

    def relay(self, data: bytes) -> bytes:
        """Takes a stream's events, or a task's whole reply. Of those, only the last task's gives a result."""
        if self._count == 1:
            return data
        return self._relay_events(data) if self._stream else self._relay_object(data)

    def _merge(self, data: bytes) -> Json:
        reply: Json = msgspec.json.decode(data)
        if self._native:
            return {**reply, "index": self._index}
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

    def _relay_events(self, events: bytes) -> bytes:
        replies = (self._merge(event.removeprefix(b"data: ")) for event in events.split(b"\n\n") if event)
        # The chunk that only carries usage comes once, at the very end.
        kept = (reply for reply in replies if self._native or reply["choices"] or self._index == self._count - 1)
        return b"".join(b"data: " + msgspec.json.encode(reply) + b"\n\n" for reply in kept)

    def _relay_object(self, data: bytes) -> bytes:
        reply = self._merge(data)
        if self._native:
            self._native_replies.append(reply)
        elif reply is not self._first:
            self._first["choices"] += reply["choices"]
            self._first["usage"] = reply.get("usage")
        return msgspec.json.encode(self._native_replies or self._first) if self._index == self._count - 1 else b""
