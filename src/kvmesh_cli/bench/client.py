"""Sends timed chat requests, made of real text."""

import math
import random
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

import aiohttp
import msgspec

from kvmesh.errors import SetupError
from kvmesh_cli.bench.report import progress

Messages = list[dict[str, str]]


class Prose:
    """Seeded passages of Python's own documentation, each with a beginning of its own."""

    def __init__(self, seed: int, characters_a_token: float = 4) -> None:
        self.characters_a_token = characters_a_token
        self._random = random.Random(seed)
        self._text = " ".join(" ".join(topics.values()).split())

    def passage(self, tokens: int) -> str:
        length, text = int(tokens * self.characters_a_token), f"{self._random.randrange(10**6)}."
        while len(text) < length:
            start = self._random.randrange(len(self._text))
            text += " " + self._text[start : start + min(2000, length)]
        return text[:length]

    def message(self, role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": self.passage(tokens)}


@dataclass(frozen=True)
class Reply:
    text: str
    sent: float
    # When each piece of text arrived.
    arrivals: list[float]
    computed: int
    reused: int
    generated: int
    # By the engine's own account, where the server gives one.
    compute_seconds: float = math.nan

    @property
    def waited_seconds(self) -> float:
        """Unlike the time to the first token, this hardly changes with the engine's speed of the moment."""
        return self.first_token_seconds - self.compute_seconds

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    def longest_gap(self, start: float, end: float) -> float:
        return max((b - a for a, b in pairwise(self.arrivals) if b > start and a < end), default=0)

    def as_message(self) -> dict[str, str]:
        return {"role": "assistant", "content": self.text}


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def call(self, url: str, body: object = None, method: str | None = None) -> Any:
        return msgspec.json.decode(await self.read(url, body, method))

    async def read(self, url: str, body: object = None, method: str | None = None) -> bytes:
        async with self._session.request(method or ("GET" if body is None else "POST"), url, json=body) as response:
            if not response.ok:
                raise SetupError(f"{url} answered {response.status}: {await response.text()}")
            return await response.read()

    async def answers(self, url: str) -> bool:
        try:
            async with self._session.get(url) as response:
                return response.ok
        except aiohttp.ClientError:
            return False

    async def chat(self, url: str, messages: Messages, max_tokens: int, **fields: object) -> Reply:
        request = {"model": "bench", "messages": messages, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        body = msgspec.json.encode({**request, "stream_options": {"include_usage": True}, **fields})
        text, arrivals, usage, timings, sent = "", [], None, dict[str, float](), time.perf_counter()
        headers = {"Content-Type": "application/json"}
        async with self._session.post(f"{url}/v1/chat/completions", data=body, headers=headers) as response:
            if not response.ok:
                raise SetupError(f"{url} answered {response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data:") and b"{" in line:
                    event = msgspec.json.decode(line[5:])
                    usage, timings = event.get("usage") or usage, event.get("timings") or timings
                    for choice in event.get("choices", ()):
                        piece = choice["delta"].get("content") or choice["delta"].get("reasoning_content") or ""
                        if piece or choice.get("finish_reason"):
                            text += piece
                            arrivals.append(time.perf_counter())
        if not (usage and arrivals):
            raise SetupError(f"the stream from {url} broke off")
        reused = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        counts = usage["prompt_tokens"] - reused, reused, usage["completion_tokens"]
        return Reply(text, sent, arrivals, *counts, timings.get("prompt_ms", math.nan) / 1000)

    async def attempt(self, url: str, messages: Messages, max_tokens: int, **fields: object) -> Reply:
        """As `chat`, but a failure is a reply without arrivals."""
        try:
            return await self.chat(url, messages, max_tokens, **fields)
        except (SetupError, aiohttp.ClientError) as error:
            progress(f"A request failed: {error}")
            return Reply("", 0, [], 0, 0, 0)


def tokens_a_second(replies: Sequence[Reply]) -> float:
    """Of replies that ran at once."""
    seconds = max(reply.arrivals[-1] for reply in replies) - min(reply.arrivals[0] for reply in replies)
    return sum(reply.generated - 1 for reply in replies) / seconds


@asynccontextmanager
async def connect(key: str | None = None) -> AsyncIterator[Client]:
    # b9222 closes a connection after a stream without saying so.
    connector, headers = aiohttp.TCPConnector(force_close=True, limit=0), {"Authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(), headers=headers if key else None
    ) as session:
        yield Client(session)
