"""The server beside llama.cpp's library, on the same weights: `python -m benchmarks.speed`."""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks import targets
from benchmarks.charts import draw_ratios
from benchmarks.isolation import in_new_process
from serve_app.arithmetic import ceil_div
from serve_app.cli.bench import measure_server
from serve_app.cli.client import Client
from serve_app.config import ModelConfig
from serve_app.load import Workload
from serve_app.planning.machine import usable_cores

_PEER_FORMATS = {"int4": "Q4_0", "int8": "Q8_0", "none": "BF16"}
_ROUNDS = {1: 6, 16: 1}  # by streams
_LONG_PROMPT, _AFTER_IT = 4000, 48
_LETTER = """Dear neighbours, the water in our street will be turned off on Monday from nine in the
morning until about three in the afternoon, while the old pipe under the pavement is replaced.
Please fill a few bottles the evening before, and do not run a washing machine that day. Cars
parked between the bakery and the school must be moved by eight. When the water comes back it may
look cloudy for a minute or two, which is only air and does no harm. If anyone in your home needs
water for medical reasons, tell the caretaker by Friday, and we will bring a tank to your door."""
_CHATS = {
    "Rewriting a text": f"Copy this letter exactly, but change Monday to Tuesday.\n\n{_LETTER}",
    "A story, where drafts miss": "Tell me a story about a lighthouse keeper and a fox.",
}


class Row(NamedTuple):
    case: str
    ours: float  # tokens/s, as is the next
    against: str
    theirs: float
    cores_beside: float | None = None  # taken by the server's other processes


class Peer:
    def __init__(self, python: str, weights: Path, threads: int) -> None:
        script = Path(__file__).with_name("llama_cpp_peer.py")
        self._command = [python, script, weights, threads]

    def seconds(self, *shape: int) -> tuple[float, float]:
        command = [*map(str, [*self._command, *shape])]
        times = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        return times["prefill_s"], times["decode_s"]

    def speed(self, streams: int) -> float:
        prompt, new = Workload.prompt_words, Workload.new_tokens
        return (
            streams * new / sum(self.seconds(streams, prompt, new, ceil_div(_ROUNDS[streams], 2)))
        )


def _workload(streams: int) -> Workload:
    return Workload((streams,), rounds=_ROUNDS.get(streams, 1))


def _under_load(server: targets.Server, streams: int) -> tuple[float, float]:
    """Tokens/s, and the cores that Ray, the ingress and the tokenizer took meanwhile."""
    family = psutil.Process(server.pid).children(recursive=True)
    others = [process for process in family if "model-" not in " ".join(process.cmdline())]
    for process in others:
        process.cpu_percent()  # starts its clock
    client = Client(server.address, None)
    [result] = asyncio.run(measure_server(client, "plain", _workload(streams)))
    return result.tokens_per_s, sum(process.cpu_percent() for process in others) / 100


def _timed(client: Client, path: str, **body: Any) -> tuple[float, float]:
    """Seconds to the first token, and tokens/s after it."""
    body |= {"stream": True, "temperature": 0, "ignore_eos": True}
    start = time.perf_counter()
    first, *_, last = (time.perf_counter() for _ in client.events(path, body))
    return first - start, (body["max_tokens"] - 1) / (last - first)


def _long_prompt(client: Client) -> list[tuple[float, float]]:
    """A new document and a question; then the same with another question."""
    document = random.choices(range(1000, 20_000), k=_LONG_PROMPT - 16)
    prompts = (document + random.choices(range(1000, 20_000), k=16) for _ in range(2))
    return [_timed(client, "/v1/completions", prompt=p, max_tokens=_AFTER_IT) for p in prompts]


def _speculation(client: Client, weights: str) -> Iterator[Row]:
    for case, text in _CHATS.items():
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 128}
        pairs = [
            [_timed(client, "/v1/chat/completions", model=m, **chat)[1] for m in ("guess", "plain")]
            for _ in range(5)
        ]
        guessing, plain = map(statistics.median, zip(*pairs, strict=True))
        yield Row(f"{weights}: {case.lower()}", guessing, "no speculation", plain)


def _means(one: tuple[float, float], other: tuple[float, float]) -> tuple[float, float]:
    return (one[0] + other[0]) / 2, (one[1] + other[1]) / 2


def compare(source: str, quantize: Any, peer: Peer, crowds: list[int]) -> Iterator[Row]:
    # Random words make a model repeat itself, so speculation would flatter us.
    plain = ModelConfig(source=source, name="plain", quantize=quantize, speculate=False)
    weights = quantize.replace("none", "as stored")
    their_prefill_s, their_decode_s = peer.seconds(1, _LONG_PROMPT, _AFTER_IT, 1)

    def others(streams: int) -> tuple[float, float]:
        [bare] = in_new_process(targets.run, targets.engine, plain, _workload(streams))
        return peer.speed(streams), bare.tokens_per_s

    before = {streams: others(streams) for streams in _ROUNDS}
    with targets.serving(plain, ModelConfig(source=source, name="guess", quantize=quantize)) as at:
        client = Client(at.address, None)
        first = {streams: _under_load(at, streams) for streams in (*_ROUNDS, *crowds)}
        (cold_s, decode), (warm_s, _) = _long_prompt(client)
        speculation = list(_speculation(client, weights))
        second = {streams: _under_load(at, streams) for streams in _ROUNDS}
    # All are timed twice, ours between the others', since the machine's speed drifts.
    ours = first | {streams: _means(first[streams], second[streams]) for streams in _ROUNDS}
    for streams in _ROUNDS:
        case, (speed, cores) = f"{weights}: {streams} stream{'s' * (streams > 1)}", ours[streams]
        theirs, bare = _means(before[streams], others(streams))
        yield Row(case, speed, "llama.cpp", theirs)
        yield Row(case, speed, "the bare engine", bare, cores)
    for streams in crowds:
        yield Row(f"{weights}: {streams} streams", ours[streams][0], "16 streams", ours[16][0])
    cold, long = _LONG_PROMPT / cold_s, f"{weights}: {_LONG_PROMPT:,}-token prompt"
    yield Row(long, cold, "llama.cpp", _LONG_PROMPT / their_prefill_s)
    yield Row(
        f"{weights}: decoding after it", decode, "llama.cpp", (_AFTER_IT - 1) / their_decode_s
    )
    yield Row(f"{weights}: that prompt again", _LONG_PROMPT / warm_s, "the first time", cold)
    yield from speculation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python that has llama-cpp-python")
    parser.add_argument("ggufs", type=Path, help="a folder with Q4_0.gguf, Q8_0.gguf and BF16.gguf")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--formats", nargs="+", default=[*_PEER_FORMATS], choices=_PEER_FORMATS)
    parser.add_argument("--crowds", nargs="*", type=int, default=[64, 160], help="of streams")
    parser.add_argument("--chart", type=Path, help="where to draw the ratios to llama.cpp")
    args = parser.parse_args()
    print("|Case|Tokens/s|Against|Its tokens/s|Ratio|Cores for Ray|\n" + "|---" * 6 + "|")
    ratios, threads = {}, usable_cores()
    for quantize in args.formats:
        peer = Peer(args.python, args.ggufs / f"{_PEER_FORMATS[quantize]}.gguf", threads)
        crowds = args.crowds if quantize == args.formats[0] else []
        for case, ours, against, theirs, cores in compare(args.model, quantize, peer, crowds):
            cells = f"{ours:.1f}|{against}|{theirs:.1f}|{ours / theirs:.2f}"
            print(f"|{case}|{cells}|{f'{cores:.2f}' if cores else ''}|", flush=True)
            if against == "llama.cpp":
                ratios[case] = ours / theirs
    if args.chart:
        draw_ratios(ratios, args.chart)


if __name__ == "__main__":
    main()
