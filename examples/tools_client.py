"""A tool call and its result, on any model: python examples/tools_client.py [PORT]"""

import sys
from typing import Any

from openai import OpenAI

port = sys.argv[1] if sys.argv[1:] else 8000
client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
country = {
    "type": "object",
    "properties": {"country": {"enum": ["France"]}},
    "required": ["country"],
}
tools: Any = [{"type": "function", "function": {"name": "capital_of", "parameters": country}}]
messages: Any = [{"role": "user", "content": "What is the capital of France?"}]
options: Any = {"model": client.models.list().data[0].id, "tools": tools, "temperature": 0}

reply = client.chat.completions.create(messages=messages, tool_choice="required", **options)
[call] = reply.choices[0].message.tool_calls
print(call.function.name, call.function.arguments)
messages += [
    reply.choices[0].message,
    {"role": "tool", "tool_call_id": call.id, "content": "Paris"},
]
reply = client.chat.completions.create(messages=messages, max_tokens=30, **options)
print(reply.choices[0].message.content)
