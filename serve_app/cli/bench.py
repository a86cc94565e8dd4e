"""`tokenray bench`: the load generator, against any server of OpenAI's completions."""

import json
from collections.abc import AsyncIterator

import aiohttp

from serve_app.cli.client import Client, ClientError, read_event
from serve_app.cli.tables import print_table
from serve_app.errors import first_line
from serve_app.load import TEMPERATURE, TOP_P, Result, Workload, measure

_HEADINGS = "STREAMS|TOKENS/S|FIRST TOKEN MS|BETWEEN TOKENS MS|LONGEST PAUSE MS"


def read_streams(text: str) -> tuple[int, ...]:
    counts = text.replace(",", " ").split()
    if not counts or not all(count.isdecimal() and 0 < float(count) <= 10_000 for count in counts):
        raise ClientError(f"--streams is {text!r}, but must be counts up to 10000, such as 1,4,16")
    return tuple(map(int, counts))


def first_model(client: Client) -> str:
    for model in client.get("/v1/models", "data") or ():
        return str(model["id"])
    raise ClientError(f"{client.url} lists no model; name one with --model")


async def measure_server(
    client: Client, model: str, workload: Workload, pid: int | None = None
) -> list[Result]:
    url = f"{client.url}/v1/completions"
    settings = {"model": model, "temperature": TEMPERATURE, "top_p": TOP_P, "ignore_eos": True}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}

    async def generate(prompt: str, length: int) -> AsyncIterator[int]:
        body = {**settings, **streaming, "prompt": prompt, "max_tokens": length}
        usage = None
        async with http.post(url, json=body, headers=client.headers) as reply:
            if not reply.ok:
                raise client.refusal(reply.status, await reply.read())
            async for line in reply.content:
                if event := read_event(line):
                    # Chunks are not tokens, so only the usage at the end gives the count.
                    usage = event.get("usage") or usage
                    yield usage["completion_tokens"] if usage else 0
        if not usage:
            raise ClientError(f"{url} streamed no usage, so its tokens cannot be counted")

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(900)
    try:
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
            return await measure(generate, workload, pid)
    except (aiohttp.ClientError, TimeoutError, json.JSONDecodeError) as error:
        raise ClientError(f"a request to {url} failed: {first_line(error)}") from None


def print_results(results: list[Result], as_json: bool) -> None:
    keys = "streams", "tokens_per_s", "first_token_ms", "between_tokens_ms", "longest_pause_ms"
    rows = [[round(getattr(result, key), 1) for key in keys] for result in results]
    if as_json:
        print(json.dumps([dict(zip(keys, row, strict=True)) for row in rows], indent=2))
    else:
        print_table(_HEADINGS.split("|"), rows)
