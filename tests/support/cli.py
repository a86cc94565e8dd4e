"""Running the `tokenray` command in this process."""

import re

from typer.testing import CliRunner

from serve_app.cli import app


def run(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def refusal(*arguments, **options):
    result = run(*arguments, **options)
    assert result.exit_code == 1
    [line] = result.stderr.splitlines()
    return line


def rows(result):
    return [re.split("  +", line) for line in result.stdout.splitlines()[1:]]
