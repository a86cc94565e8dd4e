"""The classes that a runner of your own extends. docs/models.md has the details."""

from serve_app.runners.hf.generic import GenericRunner
from serve_app.runners.hf.paged import PagedRunner

__all__ = ["GenericRunner", "PagedRunner"]
