"""What the commands share: options, and the form of an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from serve_app.cli.client import ClientError
from serve_app.cli.tables import one_line
from serve_app.errors import SetupError

LOCAL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(envvar="TOKENRAY_URL", help="The server's address.")]
ApiKey = Annotated[str | None, typer.Option(envvar="TOKENRAY_API_KEY", help="If it needs one.")]
ModelName = Annotated[str | None, typer.Option(help="By default, the server's first.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (SetupError, ClientError) as error:
        typer.echo(f"tokenray: {one_line(error)}", err=True)
        raise typer.Exit(1) from None
