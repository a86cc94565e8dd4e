"""The server beside llama.cpp's library and OpenVINO GenAI: `python -m benchmarks.speed`."""

import argparse
import asyncio
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import targets
from benchmarks.charts import draw_ratios
from benchmarks.chat_questions import QUESTIONS
from serve_app.cli.bench import measure_server
from serve_app.cli.client import Client
from serve_app.config import ModelConfig
from serve_app.load import Workload
from serve_app.planning.machine import usable_cores

_SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_RUNS = 3
_REQUESTS = 2  # of a lone stream, in each run
_CHATS = 7  # in each run
_CHAT_TOKENS = 192
_LONG_PROMPT = 2000


class Weights(NamedTuple):
    settings: dict[str, Any]  # ours. With no `source`, it is llama.cpp's file
    files: tuple[str, str]  # llama.cpp's and OpenVINO's
    has_all_cases: bool = False


_WEIGHTS = {
    "int4": Weights({"source": _SMALL, "quantize": "int4"}, ("Q4_0", "Q4_0"), True),
    "int8": Weights({"source": _SMALL, "quantize": "int8"}, ("Q8_0", "Q8_0"), True),
    "stored": Weights({"source": _SMALL, "bfloat16_products": True}, ("BF16", "F16")),
    "1.7B": Weights({}, ("1.7B-Q4_K_M", "1.7B-Q4_K_M")),
}


class Work(NamedTuple):
    """What the server has just done, and the peers then do."""

    streams: int
    prompt: int  # tokens of each
    answer: int
    rounds: int
    tokens_per_s: float

    @property
    def counted_tokens(self) -> int:
        return self.streams * self.rounds * (self.answer if self.answer > 1 else self.prompt)


class Peer:
    """A process that keeps its model loaded."""

    def __init__(self, stack: ExitStack, python: str, name: str, weights: Path) -> None:
        script = Path(__file__).with_name("peer.py")
        command = [python, str(script), name, str(weights), str(usable_cores())]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = stack.enter_context(
            subprocess.Popen(command, stderr=subprocess.DEVNULL, **pipes)
        )
        self._seconds(2, 32, 4)  # brings the weights in

    def tokens_per_s(self, work: Work) -> float:
        times = (self._seconds(work.streams, work.prompt, work.answer) for _ in range(work.rounds))
        return work.counted_tokens / sum(times)

    def _seconds(self, *shape: int) -> float:
        assert self._process.stdout
        print(*shape, file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("seconds"):
                return float(line.split()[1])
        raise RuntimeError(f"{self._process.args!r} has failed")


def _random_words(client: Client, streams: int) -> Work:
    """Without speculation: random words make a model repeat itself, which would flatter it."""
    workload = Workload((streams,), rounds=_REQUESTS if streams == 1 else 1)
    [result] = asyncio.run(measure_server(client, "plain", workload))
    lengths = workload.prompt_words, workload.new_tokens
    return Work(streams, *lengths, workload.rounds, result.tokens_per_s)


def _chats(client: Client, questions: Iterator[str], temperature: float) -> Work:
    """The peers get prompts and answers of the mean length, less what our prefix cache had."""
    settings = {"model": "usual", "temperature": temperature, "max_tokens": _CHAT_TOKENS}
    prompt = answer = 0
    start = time.perf_counter()
    for question in islice(questions, _CHATS):
        body = {"messages": [{"role": "user", "content": question}], "stream": True, **settings}
        *_, last = client.events("/v1/chat/completions", body)
        usage = last["usage"]
        prompt += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        answer += usage["completion_tokens"]
    speed = answer / (time.perf_counter() - start)
    return Work(1, prompt // _CHATS, answer // _CHATS, _REQUESTS, speed)


def _long_prompt(client: Client) -> Work:
    prompt = random.choices(range(1000, 20_000), k=_LONG_PROMPT)
    body = {"model": "plain", "prompt": prompt, "max_tokens": 1, "stream": True}
    start = time.perf_counter()
    list(client.events("/v1/completions", body))
    return Work(1, _LONG_PROMPT, 1, 1, _LONG_PROMPT / (time.perf_counter() - start))


def _cases(client: Client, weights: Weights) -> dict[str, Callable[[], Work]]:
    cases: dict[str, Callable[[], Work]] = {
        "1 stream": partial(_random_words, client, 1),
        "16 streams": partial(_random_words, client, 16),
    }
    if weights.has_all_cases:
        questions = iter(QUESTIONS)  # none is asked twice
        cases["chat, greedy"] = partial(_chats, client, questions, 0)
        cases["chat, at 0.7"] = partial(_chats, client, questions, 0.7)
        cases[f"{_LONG_PROMPT:,}-token prompt"] = partial(_long_prompt, client)
    return cases


def compare(weights: Weights, python: str, folder: Path) -> Iterator[tuple[str, list[Any]]]:
    """Each case, with each run's tokens a second: ours, and then each peer's. They alternate."""
    files = [folder / f"{name}.gguf" for name in weights.files]
    settings: dict[str, Any] = {"source": str(files[0])} | weights.settings
    models = [ModelConfig(name="plain", speculate=False, **settings)]
    if weights.has_all_cases:
        models.append(ModelConfig(name="usual", **settings))
    with ExitStack() as stack:
        names = "llama.cpp", "OpenVINO"
        peers = [Peer(stack, python, *pair) for pair in zip(names, files, strict=True)]
        client = Client(stack.enter_context(targets.serving(*models)).address, None)
        for name, case in _cases(client, weights).items():
            runs = []
            for _ in range(_RUNS):
                work = case()
                runs.append([work.tokens_per_s, *(peer.tokens_per_s(work) for peer in peers)])
            yield name, list(zip(*runs, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python that has llama-cpp-python and openvino-genai")
    parser.add_argument("ggufs", type=Path, help="a folder with the peers' files")
    parser.add_argument("--weights", nargs="+", default=[*_WEIGHTS], choices=_WEIGHTS)
    parser.add_argument("--chart", type=Path, help="where to draw the ratios")
    args = parser.parse_args()
    print("|Weights|Case|Tokenray|llama.cpp|OpenVINO|Ratio|\n" + "|---" * 6 + "|")
    ratios = {}
    for label in args.weights:
        for case, speeds in compare(_WEIGHTS[label], args.python, args.ggufs):
            ours, *theirs = map(statistics.median, speeds)
            ratio = ratios[f"{label}: {case}"] = ours / max(theirs)
            cells = (", ".join(f"{speed:.3g}" for speed in runs) for runs in speeds)
            print("", label, case, *cells, f"{ratio:.2f}", "", sep="|", flush=True)
    if args.chart:
        draw_ratios(ratios, args.chart)


if __name__ == "__main__":
    main()
