"""Plain columns, which read the same on a terminal and in a pipe."""

from collections.abc import Sequence

import typer
from rich.cells import cell_len

from serve_app.cli.client import printable


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[one_line(cell) for cell in row] for row in [headings, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for index, line in enumerate(lines):
        cells = (_padded(cell, width) for cell, width in zip(line, widths, strict=True))
        typer.secho("  ".join(cells).rstrip(), bold=index == 0)


def one_line(value: object) -> str:
    return " ".join(printable(str(value)).split())


def _padded(text: str, width: int) -> str:
    """Unlike `str.ljust`, it knows that some characters are two columns wide."""
    return text + " " * (width - cell_len(text))
