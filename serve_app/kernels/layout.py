"""A step as the torch kernels take it. Its tensors are int32, but for the pictures' vectors."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

MAX_PARTS = 64  # into which one run's context is cut


class WorkList(NamedTuple):
    """What attention's programs do. A run is a few tokens of one sequence that attend together.

    An item is one run over one part of its context, or over all of it. The parts of a run follow
    each other, and the runs that have several come first.
    """

    items: Tensor  # [items, 4]: first token, token count (0 if unused), part, parts
    splits: Tensor  # the first item of each run that has several parts; -1 if unused
    run_tokens: int  # no run is longer
    max_parts: int  # of those runs together


class StateGroup(NamedTuple):
    """Sequences that have equally many tokens in a step, as recurrent layers take them."""

    rows: Tensor  # [sequences, tokens]
    old: Tensor  # [sequences]: the slot of the state that each reads
    new: Tensor  # and of the one that it writes


class Layout(NamedTuple):
    """A step's tokens, and where they belong. In a CUDA graph, padding follows them."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    sequences: Tensor  # [tokens]: each one's row of `tables`; -1 for padding
    logit_rows: Tensor
    tables: Tensor  # [table rows, blocks], in order of position
    window_tables: Tensor  # what windowed layers take for `tables`
    work: WorkList
    # Only for some models:
    adapters: Tensor | None = None  # [tokens]: -1 for none. None if no token has one
    ends: Tensor | None = None  # [tokens]: each sees the positions before its end, later ones too
    token_types: Tensor | None = None  # [tokens]
    long_ropes: Tensor | None = None  # [tokens]: 1 where LongRoPE's long frequencies apply
    rope_positions: Tensor | None = None  # [tokens, 3], where pictures lie on a grid
    chunks: Tensor | None = None  # [sequences, 4]: first token, token count, old and new state slot
    # Only outside graphs, since their shapes change from step to step:
    spans: Sequence[Sequence[int]] = ()  # each sequence's table row, first position and token count
    state_groups: Sequence[StateGroup] = ()
    image_rows: Tensor | None = None
    image_vectors: Tensor | None = None  # in place of those tokens' embeddings
