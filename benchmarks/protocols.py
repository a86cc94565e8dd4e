"""Each protocol, and a grammar, beside /v1/completions: `python -m benchmarks.protocols`.

Not every protocol can ignore the end token, so the model is served from a copy that has none,
with a template that adds nothing. Then all requests have the same length.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import grpc

from benchmarks.targets import serving
from serve_app.config import ModelConfig
from serve_app.load import TEMPERATURE, TOP_P, Generate, Workload, measure
from serve_app.protocols.jina import wire
from serve_app.weights.files import ModelFiles

_SAMPLING = {"temperature": TEMPERATURE, "top_p": TOP_P}
_LONG_LIST = {"type": "array", "items": {"type": "string"}, "minItems": 200}


def clients(http: aiohttp.ClientSession, channel: Any) -> dict[str, Generate]:
    async def post(
        path: str, limit: str, prompt: str, length: int, **more: Any
    ) -> AsyncIterator[int]:
        texts = (
            {"prompt": prompt}
            if path == "completions"
            else {"input": prompt, "messages": _turns(prompt)}
        )
        body = {**texts, limit: length, "stream": True, **_SAMPLING, **more}
        async with http.post(f"/v1/{path}", json=body, raise_for_status=True) as reply:
            text = await reply.text()
        assert any(end in text for end in ('"length"', '"max_output_tokens"}', '"max_tokens"')), (
            text[-300:]
        )
        yield length

    async def textgen(prompt: str, length: int) -> AsyncIterator[int]:
        async with http.ws_connect("/api/v1/stream") as socket:
            await socket.send_json({"prompt": prompt, "max_new_tokens": length, **_SAMPLING})
            while "text" in (frame := await socket.receive_json()):
                pass
        assert "error" not in frame, frame
        yield length

    async def exllama(prompt: str, length: int) -> AsyncIterator[int]:
        async with http.ws_connect("/") as socket:
            request = {"action": "stream", "request_id": 0, "temp": TEMPERATURE, "top_p": TOP_P}
            await socket.send_json({**request, "text": prompt, "maxNew": length})
            while not (await socket.receive_json())["response"].endswith("</s>"):
                pass
        yield length

    async def jina(prompt: str, length: int) -> AsyncIterator[int]:
        conf = {"max_new_tokens": length, "do_sample": True, **_SAMPLING}
        request = wire.write({"endpoint": "/stream"}, {"message": _turns(prompt), "gen_conf": conf})
        call = channel.unary_stream("/jina.JinaSingleDocumentRequestRPC/stream_doc")
        replies = [reply async for reply in call(request.data)]
        assert "text" in wire.read(wire.Frame(replies[-1]))[2], replies[-1]
        yield length

    return {
        "completions": partial(post, "completions", "max_tokens"),
        "completions, with a schema": partial(
            post, "completions", "max_tokens", guided_json=_LONG_LIST
        ),
        "chat": partial(post, "chat/completions", "max_tokens"),
        "responses": partial(post, "responses", "max_output_tokens"),
        "anthropic": partial(post, "messages", "max_tokens"),
        "textgen": textgen,
        "exllama": exllama,
        "jina": jina,
    }


def _turns(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def _endless_copy(source: str, copy: Path) -> None:
    for path in ModelFiles.locate(source).weights_folder().iterdir():
        if path.name.endswith(("config.json", "special_tokens_map.json")):
            settings = json.loads(path.read_text()) | {"eos_token_id": None, "eos_token": None}
            (copy / path.name).write_text(json.dumps(settings))
        else:
            (copy / path.name).symlink_to(path)


async def _compare(address: str, grpc_port: int, workload: Workload, repeats: int) -> None:
    http = aiohttp.ClientSession(address)
    async with http, grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}") as channel:
        protocols = clients(http, channel)
        runs: dict[str, list[list[float]]] = {name: [] for name in protocols}
        for _ in range(repeats):  # in turns, so that the machine's moods fall on all alike
            for name, generate in protocols.items():
                runs[name].append([r.tokens_per_s for r in await measure(generate, workload, None)])
    medians = {
        name: [*map(statistics.median, zip(*run, strict=True))] for name, run in runs.items()
    }
    for name, speeds in medians.items():
        pairs = zip(workload.streams, speeds, medians["completions"], strict=True)
        print(
            name,
            *(
                f"| {n} streams: {speed:.0f} tokens/s, {speed / base:.2f}"
                for n, speed, base in pairs
            ),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as copy:
        _endless_copy(args.model, Path(copy))
        model = ModelConfig(source=copy, quantize="int8", chat_template="{{ messages[0].content }}")
        with serving(model, config_file="examples/jina.yaml") as server:
            workload = Workload(streams=(1, 16), rounds=1)
            asyncio.run(_compare(server.address, server.grpc_port, workload, args.repeats))


if __name__ == "__main__":
    main()
