"""The `tokenray` command."""

from serve_app.cli.commands import app

__all__ = ["app"]
