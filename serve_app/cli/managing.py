"""The commands that list and change a running server's models."""

import json
from typing import Annotated

import typer

from serve_app.cli import models
from serve_app.cli.client import Client, ClientError
from serve_app.cli.options import LOCAL, ApiKey, AsJson, Url, one_line_errors

app = typer.Typer()

Source = Annotated[str, typer.Argument(help="A hub name, or a folder or bucket of the server's.")]
Name = Annotated[str | None, typer.Option(help="What clients call it; SOURCE by default.")]
Quantize = Annotated[str | None, typer.Option(help="none, int8 or int4.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any other model key.")
]


@app.command()
def pull(
    source: Source,
    name: Name = None,
    quantize: Quantize = None,
    settings: Settings = None,
    url: Url = LOCAL,
    api_key: ApiKey = None,
) -> None:
    """Have a running server download a model, which then loads when it is asked for."""
    with one_line_errors():
        client = Client(url, api_key)
        entry = models.new_entry(source, name, settings or [], quantize=quantize)
        served = models.served_entry(client, entry["name"])
        if served and served["source"] == entry["source"]:  # an update, which keeps its settings
            entry = served | entry
        else:
            entry.setdefault("autoscaling", {"min_replicas": 0})
        models.put_model(client, entry)


@app.command()
def add(
    source: Source,
    name: Name = None,
    quantize: Quantize = None,
    settings: Settings = None,
    adapter_of: Annotated[
        str | None, typer.Option(metavar="MODEL", help="SOURCE is a LoRA adapter of this model.")
    ] = None,
    url: Url = LOCAL,
    api_key: ApiKey = None,
) -> None:
    """Load a model on a running server, in place of any of its name."""
    with one_line_errors():
        client = Client(url, api_key)
        if adapter_of is None:
            entry = models.new_entry(source, name, settings or [], quantize=quantize)
        elif quantize or settings:
            raise ClientError("an adapter has its model's settings, and takes none of its own")
        else:
            entry = models.with_adapter(client, adapter_of, name or source, source)
        models.put_model(client, entry)


@app.command()
def remove(
    name: Annotated[str, typer.Argument(help="Of a model, or of an adapter.")],
    files: Annotated[
        bool, typer.Option("--files", help="Delete its downloads and packed weights too.")
    ] = False,
    url: Url = LOCAL,
    api_key: ApiKey = None,
) -> None:
    """Take a model off a running server. Its open streams finish."""
    with one_line_errors():
        models.remove_model(Client(url, api_key), name, files)


@app.command("list")
def list_models(url: Url = LOCAL, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """List a running server's models, with their sizes on its disk."""
    with one_line_errors():
        listed = models.list_models(Client(url, api_key))
    if as_json:
        print(json.dumps({"models": listed}, indent=2))
    else:
        models.print_models(listed)


@app.command()
def reload(url: Url = LOCAL, api_key: ApiKey = None) -> None:
    """Have a running server read its config again, and change the models that differ."""
    with one_line_errors():
        models.reload_config(Client(url, api_key))
