"""Matching a checkpoint's names to a model's."""

from collections.abc import Iterable

# Wrappers that come and go between versions of transformers, and between base and full models.
_WRAPPERS = {"model", "language_model", "transformer", "vision_model"}


def _without_wrappers(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)


def match_names(theirs: Iterable[str], ours: Iterable[str]) -> dict[str, str]:
    """For each of our names that the checkpoint has, what it is called there."""
    exact = set(theirs)
    similar = {_without_wrappers(name): name for name in exact}
    found = {name: name if name in exact else similar.get(_without_wrappers(name)) for name in ours}
    return {name: other for name, other in found.items() if other}
