"""Two turns with OpenAI's SDK: python examples/openai_responses.py [HOST:PORT [KEY]]"""

import sys

from openai import OpenAI

address = sys.argv[1] if sys.argv[1:] else "127.0.0.1:8081"
client = OpenAI(base_url=f"http://{address}/v1", api_key=sys.argv[2] if sys.argv[2:] else "unused")

items = []
for question in ("What is the capital of France?", "And of Italy?"):
    items.append({"role": "user", "content": question})
    response = client.responses.create(model="any", max_output_tokens=24, input=items)
    items += response.output
    print(response.output_text)

print(f"reused {response.usage.input_tokens_details.cached_tokens} of {response.usage.input_tokens} tokens")
