"""`tokenray bench`: the load generator, against any server of OpenAI's completions."""

import json
from collections.abc import AsyncIterator

import aiohttp

from serve_app.cli.client import Client, ClientError, read_event
from serve_app.cli.tables import print_table
from serve_app.errors import first_line
from serve_app.load import TEMPERATURE, TOP_P, Result, Workload, measure

_MAX_STREAMS = 10_000
_HEADINGS = {  # by the field of `Result`
    "streams": "STREAMS",
    "tokens_per_s": "TOKENS/S",
    "first_token_ms": "FIRST TOKEN MS",
    "between_tokens_ms": "BETWEEN TOKENS MS",
    "longest_pause_ms": "LONGEST PAUSE MS",
}


def read_streams(text: str) -> tuple[int, ...]:
    counts = text.replace(",", " ").split()
    if not counts or not all(map(_is_stream_count, counts)):
        raise ClientError(
            f"--streams is {text!r}, but must be counts up to {_MAX_STREAMS}, such as 1,4,16"
        )
    return tuple(map(int, counts))


def _is_stream_count(text: str) -> bool:
    # `int` would raise for thousands of digits.
    return text.isdecimal() and 0 < float(text) <= _MAX_STREAMS


def first_model(client: Client) -> str:
    models = client.generating_models()
    if not models:
        raise ClientError(f"{client.url} lists no model; name one with --model")
    return models[0]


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
    rows = [{key: round(getattr(result, key), 1) for key in _HEADINGS} for result in results]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(list(_HEADINGS.values()), [list(row.values()) for row in rows])
