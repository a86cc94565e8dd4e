"""The commands and their flags. Each imports what it needs, so that the others start quickly."""

import asyncio
import importlib.metadata
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from serve_app.cli import managing, usage
from serve_app.cli.client import Client
from serve_app.cli.options import LOCAL, ApiKey, AsJson, ModelName, Url, one_line_errors
from serve_app.load import Workload

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(managing.app)
app.add_typer(usage.app)

Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[MODEL... | CONFIG]",
        help="Hub names or folders, or one Ray Serve config file. By default, a small chat model.",
    ),
]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tokenray {importlib.metadata.version('tokenray')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A streaming LLM server on Ray Serve."""


@app.command()
def serve(
    targets: Targets = None,
    host: Annotated[
        str | None, typer.Option(help="Where to listen; 127.0.0.1 if no CONFIG.")
    ] = None,
    port: Annotated[int | None, typer.Option(help="8000 by default.")] = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model.")] = None,
    quantize: Annotated[str | None, typer.Option(help="none, int8 or int4.")] = None,
    gpu: Annotated[
        float | None, typer.Option(help="GPUs a replica: 0, a share or several.")
    ] = None,
    max_context: Annotated[int | None, typer.Option(help="Tokens of prompt and answer.")] = None,
    api_keys_file: Annotated[str | None, typer.Option(help="A file with a key a line.")] = None,
    model_folder: Annotated[
        list[str] | None, typer.Option(help="A folder that `tokenray add` may read from.")
    ] = None,
    log: Annotated[Path | None, typer.Option(help="A file for the log, or - for here.")] = None,
    print_config: Annotated[
        bool, typer.Option("--print-config", help="Print the YAML, and start nothing.")
    ] = False,
) -> None:
    """Serve models on a local Ray, until interrupted."""
    from serve_app.config import parse_config
    from serve_app.launcher import serve_until_stopped
    from serve_app.launcher.document import Document, Flags

    flags = Flags(
        http_options={"host": host, "port": port},
        args={"api_keys_file": api_keys_file, "model_folders": model_folder or None},
        model={"name": name, "quantize": quantize, "gpu": gpu, "max_context": max_context},
    )
    with one_line_errors(), suppress(KeyboardInterrupt):
        document = Document.load(targets or [], flags)
        for args in document.all_args:
            parse_config(args)  # a mistake here need not wait for Ray to be imported
        if print_config:
            print(document.as_yaml(), end="")
        else:
            serve_until_stopped(document, log)


@app.command()
def check(targets: Targets = None) -> None:
    """Say what each model would run on, and whether it fits. Starts nothing."""
    from serve_app.cli.check import check
    from serve_app.launcher.document import Document, Flags

    with one_line_errors():
        check(Document.load(targets or [], Flags()))


@app.command()
def chat(
    prompt: Annotated[str | None, typer.Argument(help="Ask this, and leave.")] = None,
    model: ModelName = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, max=2, help="0 is greedy.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Of each answer.")] = None,
    url: Url = LOCAL,
    api_key: ApiKey = None,
) -> None:
    """Chat with a running server. Text that is piped in gets one answer."""
    from serve_app.cli.chat import ChatSession, piped_question

    with one_line_errors():
        client = Client(url, api_key)
        session = ChatSession(
            client, system, model=model, temperature=temperature, max_tokens=max_tokens
        )
        if prompt is None and sys.stdin.isatty():
            session.converse()
        else:
            session.ask(piped_question(prompt))


@app.command()
def status(url: Url = LOCAL, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """List a running server's models and replicas."""
    from serve_app.cli.status import print_status

    with one_line_errors():
        models = Client(url, api_key).get("/status", "models")
    if as_json:
        print(json.dumps({"models": models}, indent=2))
    else:
        print_status(models)


@app.command()
def bench(
    model: ModelName = None,
    streams: Annotated[str, typer.Option(help="How many at once, in each run.")] = "1,4,16",
    prompt_words: Annotated[
        int, typer.Option(min=1, help="Of each prompt.")
    ] = Workload.prompt_words,
    new_tokens: Annotated[int, typer.Option(min=1, help="Of each answer.")] = Workload.new_tokens,
    rounds: Annotated[int, typer.Option(min=1, help="Requests a stream.")] = Workload.rounds,
    url: Url = LOCAL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Measure any server of OpenAI's completions under load."""
    from serve_app.cli.bench import first_model, measure_server, print_results, read_streams

    with one_line_errors():
        client = Client(url, api_key)
        workload = Workload(read_streams(streams), prompt_words, new_tokens, rounds)
        results = asyncio.run(measure_server(client, model or first_model(client), workload))
    print_results(results, as_json)


@app.command()
def quantize(
    source: Annotated[str, typer.Argument(help="A folder or a hub name.")],
    out: Annotated[Path, typer.Argument(help="A new folder for the checkpoint.")],
    calibration: Annotated[Path, typer.Option(help="Text like what the model will see.")],
    bits: Annotated[int, typer.Option(help="2, 3, 4 or 8.")] = 4,
    group_size: Annotated[int, typer.Option(help="Inputs that share a scale; -1 for all.")] = 32,
    tokens: Annotated[int, typer.Option(min=64, help="The most text to calibrate on.")] = 32768,
) -> None:
    """Write a GPTQ checkpoint, and compare its perplexity with the original's."""
    from serve_app.quantizing.command import quantize_checkpoint

    with one_line_errors():
        before, after = quantize_checkpoint(source, out, calibration, bits, group_size, tokens)
    typer.echo(f"Wrote {out}. Perplexity on held-out text: {before:.3f} before, {after:.3f} after.")
