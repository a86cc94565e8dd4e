"""python examples/jina_client.py [PORT], in an environment of its own with jina 3.34."""

# mypy: ignore-errors

import asyncio
import sys

from docarray import BaseDoc
from jina import Client


class Prompt(BaseDoc):
    message: list[dict]
    gen_conf: dict


class Generation(BaseDoc):
    text: str


async def main(port: int) -> None:
    client = Client(host="127.0.0.1", port=port, protocol="grpc", asyncio=True)
    question = {"role": "user", "content": "What is the capital of France?"}
    prompt = Prompt(message=[question], gen_conf={"max_new_tokens": 20})
    async for so_far in client.stream_doc(on="/stream", inputs=prompt, return_type=Generation):
        print(so_far.text)


asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 12345))
