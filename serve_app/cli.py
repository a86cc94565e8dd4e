"""The `tokenray` command."""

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
    try:
        serve_config(config)
    except KeyboardInterrupt:
        pass
    except SetupError as error:
        typer.echo(f"tokenray: {error}", err=True)
        raise typer.Exit(1) from None
