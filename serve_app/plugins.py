"""The classes that a runner of your own extends. docs/models.md has the details."""

from serve_app.runners.generic.runner import GenericRunner
from serve_app.runners.paged.runner import PagedRunner

__all__ = ["GenericRunner", "PagedRunner"]
