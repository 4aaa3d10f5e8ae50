"""Two turns over gRPC, the second streamed: python examples/grpc_chat.py [HOST:PORT [KEY]]"""

import sys

from kvmesh.client import ADDRESS, Client

address = sys.argv[1] if sys.argv[1:] else ADDRESS
key = sys.argv[2] if sys.argv[2:] else None

with Client(address, api_key=key) as client:
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    first = client.chat(messages=messages, sampling={"max_tokens": 24}, timeout=120)
    print(first.message.content)

    messages += [first.message, {"role": "user", "content": "And of Italy?"}]
    for piece in client.stream_chat(messages=messages, sampling={"max_tokens": 24}, timeout=120):
        print(piece.message.content, end="", flush=True)
    print(f"\nreused {piece.usage.cached_tokens} of {piece.usage.prompt_tokens} tokens")
