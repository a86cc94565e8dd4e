"""Put each target under the same load, one after another, and compare them with the first."""

import argparse
import asyncio
import json
from dataclasses import asdict

from benchmarks import targets
from benchmarks.isolation import in_new_process
from serve_app.cli.bench import measure_server
from serve_app.cli.client import Client
from serve_app.config import ModelConfig
from serve_app.load import Result, Workload

_OURS = {"script": targets.script, "engine": targets.engine, "server": targets.server}
_COLUMNS = "target|streams|tokens/s|ratio|first token ms|between tokens ms|longest pause ms|MB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "targets",
        nargs="*",
        default=list(_OURS),
        help="script, engine or server, each with any :KEY=VALUE,... of a model's config; "
        "or URL,MODEL[,PID] with a URL that ends in /v1",
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", default="int8", choices=["none", "int8", "int4"])
    parser.add_argument("--streams", default="1,4,16")
    parser.add_argument("--prompt-words", type=int, default=Workload.prompt_words)
    parser.add_argument("--new-tokens", type=int, default=Workload.new_tokens)
    parser.add_argument("--rounds", type=int, default=Workload.rounds)
    parser.add_argument("--json", action="store_true", help="a JSON line a result, not a table")
    args = parser.parse_args()
    streams = tuple(map(int, args.streams.split(",")))
    workload = Workload(streams, args.prompt_words, args.new_tokens, args.rounds)
    for name in args.targets:
        if name.partition(":")[0] not in (*_OURS, "http", "https"):
            parser.error(f"{name!r} is neither {', '.join(_OURS)} nor URL,MODEL")

    if not args.json:
        print(f"|{_COLUMNS}|\n{'|---' * len(_COLUMNS.split('|'))}|")
    baseline: list[Result] = []
    for name in args.targets:
        kind, _, changes = name.partition(":")
        if kind in _OURS:
            settings = dict(change.split("=", 1) for change in changes.split(",") if change)
            model = {"source": args.model, "quantize": args.quantize, **settings}
            config = ModelConfig.model_validate(model)
            results = in_new_process(targets.run, _OURS[kind], config, workload)
        else:
            base, name, *pid = name.split(",")
            results = asyncio.run(
                measure_server(Client(base, None), name, workload, *map(int, pid))
            )
        baseline = baseline or results
        for result, peer in zip(results, baseline, strict=True):
            _show(name, result, result.tokens_per_s / peer.tokens_per_s, args.json)


def _show(name: str, result: Result, ratio: float, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"target": name, "ratio": ratio, **asdict(result)}), flush=True)
        return
    speed = f"{result.tokens_per_s:.1f}|{ratio:.2f}"
    waits = f"{result.first_token_ms:.0f}|{result.between_tokens_ms:.1f}"
    rest = f"{result.longest_pause_ms:.0f}|{result.memory_mb or ''}"
    print(f"|{name}|{result.streams}|{speed}|{waits}|{rest}|", flush=True)


if __name__ == "__main__":
    main()
