"""Dividing a step's attention among a GPU's programs; see `kernels.layout.WorkList`."""

from typing import NamedTuple, Self

import numpy as np

from serve_app.arithmetic import ceil_div
from serve_app.engine.batch import Ints
from serve_app.engine.cache_spec import CacheSpec
from serve_app.kernels.layout import MAX_PARTS

_ENOUGH_PROGRAMS = 512  # about four for each multiprocessor of the largest GPUs
_SHORTEST_PART = 128  # positions; less is not worth a merge
# A run's query heads that share a KV head are the rows of one product.
_FEW_ROWS = 16  # the least that a product has, which suits decoding
_MANY_ROWS = 64
_ROW_NUMBERS = 64 * 128  # of those rows together, which a program keeps in its registers


class WorkRoom(NamedTuple):
    """The sizes of a work list that holds any step of some number of tokens."""

    run_tokens: int
    max_parts: int
    items: int
    splits: int
    window: int  # the longest of any layer

    @classmethod
    def of(cls, spec: CacheSpec, tokens: int, sequences: int, mostly_decodes: bool) -> Self:
        shapes = [group.shape for group in spec.groups]
        rows = _FEW_ROWS if mostly_decodes else _MANY_ROWS
        run_tokens = max(1, min(min(rows, _ROW_NUMBERS // s.head_dim) // s.group for s in shapes))
        max_parts = ceil_div(_ENOUGH_PROGRAMS, min(shape.kv_heads for shape in shapes))
        max_parts = min(max_parts, tokens * MAX_PARTS)
        runs = min(tokens, sequences + tokens // run_tokens)
        splits = min(runs, ceil_div(max_parts, 2))
        window = max(group.window for group in spec.groups)
        return cls(run_tokens, max_parts, runs + max_parts, splits, window)

    def plan(self, offsets: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """The items and the splits, from each token's place in its chunk and its context's end.

        A context that is several times the fair share of a program is cut into that many parts.
        """
        firsts = np.flatnonzero(offsets % self.run_tokens == 0)
        stops = np.append(firsts[1:], len(offsets))
        lengths = np.minimum(ends[stops - 1], self.window)
        # The longest start first, so that no program is left to finish alone.
        order = np.argsort(-lengths, kind="stable")
        share = max(_SHORTEST_PART, ceil_div(int(lengths.sum()), self.max_parts))
        parts = np.minimum(np.maximum(lengths[order] // share, 1), MAX_PARTS)
        first_items = parts.cumsum() - parts
        runs = np.array([firsts[order], (stops - firsts)[order], -first_items, parts], np.int32)
        items = runs.T.repeat(parts, 0)
        items[:, 2] += np.arange(len(items), dtype=np.int32)
        return items, first_items[parts > 1]
