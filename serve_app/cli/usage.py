"""`tokenray usage`: what each API key has used."""

import json
from typing import Annotated
from urllib.parse import urlencode

import typer

from serve_app.cli.client import Client
from serve_app.cli.options import LOCAL, ApiKey, AsJson, Url, one_line_errors
from serve_app.cli.tables import print_table

app = typer.Typer()

_COLUMNS = {
    "NAME": "name",
    "KEY": "key",
    "MODEL": "model",
    "REQUESTS": "requests",
    "PROMPT": "prompt_tokens",
    "CACHED": "cached_tokens",
    "COMPLETION": "completion_tokens",
}


@app.command()
def usage(
    since: Annotated[str, typer.Option(metavar="DAY", help="The first day, as 2026-01-01.")] = "",
    until: Annotated[str, typer.Option(metavar="DAY", help="The last day. Both are in UTC.")] = "",
    url: Url = LOCAL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """List a running server's requests and tokens, by API key and model."""
    query = urlencode({"since": since, "until": until})
    with one_line_errors():
        rows = Client(url, api_key).get(f"/admin/usage?{query}", "usage")
    if as_json:
        print(json.dumps({"usage": rows}, indent=2))
    else:
        cells = [[str(row[field]) or "-" for field in _COLUMNS.values()] for row in rows]
        print_table(list(_COLUMNS), cells)
