"""The `tokenray` command."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from serve_app.errors import SetupError
from serve_app.launcher import serve_config

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """A streaming LLM server on Ray Serve."""


@app.command()
def serve(config: Annotated[Path, typer.Argument(help="A Ray Serve config file.")]) -> None:
    """Serve a config on a local Ray, until interrupted."""
    with _one_line_errors(), suppress(KeyboardInterrupt):
        serve_config(config)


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

    with _one_line_errors():
        before, after = quantize_checkpoint(source, out, calibration, bits, group_size, tokens)
    typer.echo(f"Wrote {out}. Perplexity on held-out text: {before:.3f} before, {after:.3f} after.")


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        typer.echo(f"tokenray: {error}", err=True)
        raise typer.Exit(1) from None
