"""Tokenray: a streaming LLM server on Ray Serve. Only `build` and `plugins` are public."""

from collections.abc import Mapping
from typing import Any

__all__ = ["build"]


def build(args: Mapping[str, Any]) -> Any:
    """The Ray Serve application for the `args` block of a Serve config."""
    # Imported here, so that the engine can be used where Ray is not installed.
    from serve_app.app import build_application

    return build_application(args)
