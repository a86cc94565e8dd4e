"""`tokenray pull`, `add`, `remove`, `list` and `reload`: clients of a server's /admin routes."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

from serve_app.cli.client import Client, ClientError
from serve_app.cli.tables import one_line, print_table

_HEADINGS = ["MODEL", "SOURCE", "STATE", "DEVICE", "DOWNLOADED", "PACKED", "FROM"]
_MIB = 1 << 20


def list_models(client: Client) -> list[dict[str, Any]]:
    models: list[dict[str, Any]] = client.get("/admin/models", "models")
    return models


def new_entry(source: str, name: str | None, settings: Sequence[str], **flags: Any) -> Any:
    """`settings` are KEY=VALUE, with each value in YAML, as in a config."""
    entry = {"source": _as_the_server_sees(source), "name": name or source}
    entry |= {key: value for key, value in flags.items() if value is not None}
    for setting in settings:
        if not (match := re.fullmatch(r"(\w+)=(.*)", setting, re.DOTALL)):
            raise ClientError(f"{setting!r} is not KEY=VALUE")
        try:
            value = yaml.safe_load(match[2])
            entry[match[1]] = json.loads(json.dumps(value, default=str))  # YAML has dates too
        except (yaml.YAMLError, TypeError, ValueError):
            raise ClientError(f"the value of {match[1]!r} is not valid YAML; quote it") from None
    return entry


def with_adapter(client: Client, model: str, name: str, source: str) -> dict[str, Any]:
    entry = served_entry(client, model)
    if entry is None:
        raise ClientError(f"{client.url} has no model {model!r}")
    return entry | {"adapters": entry.get("adapters", {}) | {name: _as_the_server_sees(source)}}


def served_entry(client: Client, name: str) -> dict[str, Any] | None:
    return next((model["entry"] for model in list_models(client) if model["name"] == name), None)


def put_model(client: Client, entry: dict[str, Any]) -> None:
    columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    model = {}
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Checking", total=None)
        for event in client.events(_path(entry["name"]), entry, "PUT"):
            if "model" in event:
                model = event["model"]
                continue
            step = "Downloading" if event["downloaded"] < event["total"] else "Loading"
            bar.update(task, description=step, completed=event["downloaded"], total=event["total"])
    print(one_line(f"{entry['name']} is {model.get('state')}, on {_device(model)}"))


def remove_model(client: Client, name: str, files: bool) -> None:
    client.change("DELETE", _path(name) + ("?files=true" if files else ""))
    print(one_line(f"{name} is removed"))


def reload_config(client: Client) -> None:
    outcome = client.change("POST", "/admin/reload")
    lines = [
        f"{name} is {kind}" for kind in ("added", "changed", "removed") for name in outcome[kind]
    ]
    lines += [f"'{key}' has changed, which takes a restart" for key in outcome["needs_restart"]]
    for line in lines or ([] if outcome["failed"] else ["Nothing has changed"]):
        print(one_line(line))
    if outcome["failed"]:
        raise ClientError("; ".join(outcome["failed"].values()))


def print_models(models: list[dict[str, Any]]) -> None:
    rows: list[list[object]] = []
    for model in models:
        entry = model["entry"]
        sizes = [_size(model["downloaded_bytes"]), _size(model["packed_bytes"])]
        cells = [model["state"], _device(model), *sizes, model["origin"]]
        rows.append([model["name"], entry["source"], *cells])
        for name, source in entry.get("adapters", {}).items():
            rows.append([name, source, f"adapter of {model['name']}", "-", "-", "-", "-"])
    print_table(_HEADINGS, rows)
    for model in models:
        if model["error"]:
            print(one_line(f"{model['name']}: {model['error']}"))


def _as_the_server_sees(source: str) -> str:
    """It was started in another folder. `~` is left to it, since it may be on another machine."""
    return str(Path(source).resolve()) if source.startswith(".") else source


def _path(name: object) -> str:
    # Dots too, or the client would take `..` for a step in the path.
    return "/admin/models/" + quote(str(name), safe="", errors="replace").replace(".", "%2E")


def _device(model: dict[str, Any]) -> str:
    device = model.get("device") or "-"
    return f"{device} (gpu: {model['gpu']:g})" if model.get("gpu") else device


def _size(size: int) -> str:
    if not size:
        return "-"
    return f"{size / _MIB / 1024:.1f} GiB" if size >= 1024 * _MIB else f"{size / _MIB:.1f} MiB"
