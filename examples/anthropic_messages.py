"""Two turns with Anthropic's SDK: python examples/anthropic_messages.py [HOST:PORT [KEY]]"""

import sys

from anthropic import Anthropic

address = sys.argv[1] if sys.argv[1:] else "127.0.0.1:8081"
client = Anthropic(base_url=f"http://{address}", api_key=sys.argv[2] if sys.argv[2:] else "unused")

messages = []
for question in ("What is the capital of France?", "And of Italy?"):
    messages.append({"role": "user", "content": question})
    reply = client.messages.create(model="any", max_tokens=24, messages=messages)
    messages.append({"role": "assistant", "content": reply.content})
    print("".join(block.text for block in reply.content if block.type == "text"))

reused = reply.usage.cache_read_input_tokens
print(f"reused {reused} of {reused + reply.usage.input_tokens} tokens")
