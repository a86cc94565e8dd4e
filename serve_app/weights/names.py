"""Matching stored names to a model's, although wrappers come and go.

They differ between versions of transformers, and between a base model and the one with its head.
"""

from collections.abc import Iterable

_WRAPPERS = {
    "model",
    "language_model",
    "transformer",
    "text_model",
    "vision_model",
    "bert",
    "roberta",
}
_OLD_NAMES = {
    # Of the first BERTs' norms:
    "gamma": "weight",
    "beta": "bias",
    # Of Mixtral's experts:
    "block_sparse_moe": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}


class StoredNames:
    """The names of a checkpoint's or an adapter's tensors or modules, to look ours up in."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = set(names)
        self._similar = {_without_wrappers(name): name for name in sorted(self._exact)}

    def find(self, name: str) -> str | None:
        return name if name in self._exact else self._similar.get(_without_wrappers(name))


def match_names(theirs: Iterable[str], ours: Iterable[str]) -> dict[str, str]:
    """For each of our names that they have, what they call it."""
    stored = StoredNames(theirs)
    return {name: found for name in ours if (found := stored.find(name))}


def _without_wrappers(name: str) -> tuple[str, ...]:
    return tuple(_OLD_NAMES.get(part, part) for part in name.split(".") if part not in _WRAPPERS)
