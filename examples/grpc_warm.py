"""Computes a system prompt ahead of need, then asks at once: python examples/grpc_warm.py [HOST:PORT [KEY]]"""

import asyncio
import sys

from kvmesh.client import ADDRESS, AsyncClient

SYSTEM = {"role": "system", "content": "You are a patient teacher of geography. Answer in one sentence. " * 20}


async def main(address: str = ADDRESS, key: str | None = None) -> None:
    async with AsyncClient(address, api_key=key) as client:

        async def ask(question: str) -> None:
            messages = [SYSTEM, {"role": "user", "content": question}]
            reply = await client.chat(messages=messages, sampling={"max_tokens": 24})
            print(f"{reply.message.content}\nreused {reply.usage.cached_tokens} of {reply.usage.prompt_tokens} tokens")

        warmed = await client.warm(chat={"messages": [SYSTEM]})
        print(f"warmed {warmed.prompt_tokens} tokens")
        await asyncio.gather(ask("Where is Lima?"), ask("Where is Oslo?"))


asyncio.run(main(*sys.argv[1:]))
