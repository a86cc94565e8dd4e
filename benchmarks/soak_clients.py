"""The soak's clients. Each returns an answer's text, or raises Refused if it is told to wait."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import aiohttp

from serve_app.protocols.jina import wire

LENGTH = 32
_QUEUE_IS_FULL = "is full; try again"
_BAD_BODIES = [
    (400, b'{"prompt": '),
    (400, b'{"prompt": "a", "temperature": -1}'),
    (400, b'{"prompt": "a", "guided_regex": "("}'),
    (400, json.dumps({"prompt": "word " * 100_000}).encode()),
    (404, b'{"prompt": "a", "model": "absent"}'),
]


class Refused(Exception):
    """The server's queue is full."""


class Clients:
    """A client of each protocol, and those that misbehave."""

    def __init__(self, http: aiohttp.ClientSession, channel: Any) -> None:
        self._http = http
        self._channel = channel
        self.protocols: dict[str, Callable[[str], Awaitable[str]]] = {
            "chat": self._chat,
            "schema": partial(self._chat, guided_json={"type": "array", "minItems": 40}),
            "responses": self._responses,
            "anthropic": self._anthropic,
            "textgen": self._textgen,
            "jina": self._jina,
        }

    async def new_prompt(self) -> None:
        """Fills the KV cache."""
        prompt = random.choices(range(1000, 20_000), k=64)
        chunks = await self._events(
            "completions", prompt=prompt, max_tokens=LENGTH, ignore_eos=True
        )
        assert chunks[-1]["usage"]["completion_tokens"] == LENGTH, chunks[-1]

    async def hang_up(self) -> None:
        body = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True}
        try:
            async with asyncio.timeout(random.random()):
                await self._events("completions", **body)
        except TimeoutError:
            return

    async def read_slowly(self) -> None:
        body = {"prompt": "Once", "max_tokens": LENGTH, "ignore_eos": True, "logprobs": 20}
        async with await self._post("completions", body) as reply:
            text = b""
            while part := await reply.content.read(1024):
                text += part
                await asyncio.sleep(0.2)
        assert text.endswith(b"data: [DONE]\n\n") or _QUEUE_IS_FULL.encode() in text, text[-300:]

    async def bad_request(self) -> None:
        status, body = random.choice(_BAD_BODIES)
        async with self._http.post("/v1/completions", data=body) as reply:
            assert reply.status == status, (reply.status, await reply.text())

    async def _post(self, path: str, body: dict[str, Any]) -> aiohttp.ClientResponse:
        reply = await self._http.post(f"/v1/{path}", json=body | {"stream": True, "temperature": 0})
        if reply.status == 429 and reply.headers["Retry-After"]:
            reply.close()
            raise Refused
        assert reply.status == 200, await reply.text()
        return reply

    async def _events(self, path: str, **body: Any) -> list[Any]:
        async with await self._post(path, body) as reply:
            lines = (await reply.text()).split("\n")
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        for event in events:
            _check(event.get("error"))
        return events

    async def _chat(self, prompt: str, **more: Any) -> str:
        body = {"messages": _turns(prompt), "max_tokens": LENGTH, **more}
        chunks = await self._events("chat/completions", **body)
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

    async def _responses(self, prompt: str) -> str:
        events = await self._events("responses", input=prompt, max_output_tokens=LENGTH)
        return "".join(event.get("delta", "") for event in events)

    async def _anthropic(self, prompt: str) -> str:
        events = await self._events("messages", messages=_turns(prompt), max_tokens=LENGTH)
        return "".join(event.get("delta", {}).get("text", "") for event in events)

    async def _textgen(self, prompt: str) -> str:
        async with self._http.ws_connect("/api/v1/stream") as socket:
            await socket.send_json({"prompt": prompt, "max_new_tokens": LENGTH, "seed": 1})
            text = ""
            while "text" in (frame := await socket.receive_json()):
                text += frame["text"]
        _check(frame.get("error"))
        return text

    async def _jina(self, prompt: str) -> str:
        document = {"message": _turns(prompt), "gen_conf": {"max_new_tokens": LENGTH}}
        call = self._channel.unary_stream("/jina.JinaSingleDocumentRequestRPC/stream_doc")
        *_, last = [r async for r in call(wire.write({"endpoint": "/stream"}, document).data)]
        if _QUEUE_IS_FULL.encode() in last:
            raise Refused
        return str(wire.read(wire.Frame(last))[2]["text"])


def _check(error: object) -> None:
    if _QUEUE_IS_FULL in str(error):
        raise Refused
    assert not error, error


def _turns(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]
