"""A streamed chat, with its timing fields: python examples/chat_client.py [PORT]"""

import sys

from openai import OpenAI

port = sys.argv[1] if sys.argv[1:] else 8000
client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
for chunk in client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    temperature=0,
    max_tokens=100,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print(f"\n{chunk.model_extra}")
