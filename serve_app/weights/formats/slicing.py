"""Taking some outputs or some inputs of a linear weight, in any format. No number changes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from serve_app.arithmetic import ceil_div
from serve_app.errors import SetupError
from serve_app.weights.formats.base import (
    BlockQuantized,
    Blocks,
    Dense,
    GroupQuantized,
    LinearWeight,
)

Indices: TypeAlias = NDArray[np.intp]
Piece = TypeVar("Piece")  # what a weight's `read` gives

_ALIGNMENT = 32  # of the outputs that a format reads at once, and of the smallest group of inputs
_K_QUANTS = ("Q4_K", "Q5_K", "Q6_K")  # a group of these has smaller ones inside it


def take_outputs(weight: LinearWeight, kept: Indices) -> LinearWeight:
    """Nothing is read yet."""
    bias = None if weight.bias is None else weight.bias[kept]
    if isinstance(weight, Dense):
        read = _read_outputs(weight.read, weight.outputs, kept, lambda values, rows: values[rows])
        return Dense(len(kept), weight.inputs, weight.dtype, read, bias)
    if isinstance(weight, BlockQuantized):
        read_blocks = _read_outputs(weight.read, weight.outputs, kept, _rows_of_blocks)
        return replace(weight, outputs=len(kept), read=read_blocks, bias=bias)
    return replace(
        weight,
        outputs=len(kept),
        scales=weight.scales.take(kept, 1),
        zeros=weight.zeros.take(kept, 1),
        read=_read_outputs(weight.read, weight.outputs, kept, lambda words, at: words.take(at, 1)),
        bias=bias,
    )


def take_inputs(weight: LinearWeight, kept: Indices, keeps_bias: bool) -> LinearWeight:
    """Nothing is read yet. Raises SetupError if that would split a group that cannot be split."""
    if weight.bias is not None and not keeps_bias:
        weight = replace(weight, bias=np.zeros_like(weight.bias))
    if isinstance(weight, GroupQuantized):
        return _take_grouped_inputs(weight, kept)
    if isinstance(weight, BlockQuantized):
        return _take_block_inputs(weight, kept)
    read = weight.read
    return Dense(
        weight.outputs, len(kept), weight.dtype, lambda rows: read(rows).take(kept, 1), weight.bias
    )


def input_order(weight: LinearWeight) -> Indices | None:
    """Its inputs group by group, if act-order has scattered them."""
    if isinstance(weight, GroupQuantized) and not _ascends(weight.groups):
        return np.argsort(weight.groups, kind="stable")
    return None


def _read_outputs(
    read: Callable[[slice], Piece],
    outputs: int,
    kept: Indices,
    take: Callable[[Piece, Indices], Piece],
) -> Callable[[slice], Piece]:
    if not _ascends(kept):  # any piece would span all stored outputs, so those are read once
        everything = cache(lambda: read(slice(0, outputs)))
        return lambda rows: take(everything(), kept[rows])

    def read_span(rows: slice) -> Piece:
        wanted = kept[rows]
        start = int(wanted[0]) // _ALIGNMENT * _ALIGNMENT
        stop = min(outputs, ceil_div(int(wanted[-1]) + 1, _ALIGNMENT) * _ALIGNMENT)
        return take(read(slice(start, stop)), wanted - start)

    return read_span


def _rows_of_blocks(blocks: Blocks, rows: Indices) -> Blocks:
    return Blocks(blocks.codes[rows], {name: field[rows] for name, field in blocks.fields.items()})


def _take_grouped_inputs(weight: GroupQuantized, kept: Indices) -> GroupQuantized:
    used_groups, groups = np.unique(weight.groups[kept], return_inverse=True)
    bits = 4 if weight.bits == 3 else weight.bits  # so that no code spans two words
    return replace(
        weight,
        inputs=len(kept),
        bits=bits,
        scales=weight.scales[used_groups],
        zeros=weight.zeros[used_groups],
        groups=groups.astype(np.int32),
        read=lambda outputs: _gather_codes(weight.read(outputs), weight.bits, kept, bits),
    )


def _gather_codes(stored: NDArray[Any], stored_bits: int, kept: Indices, bits: int) -> NDArray[Any]:
    """From [words, outputs] with the codes of all inputs, to the same with those of `kept`."""
    words = stored.view(np.uint32)
    per_word = 32 // bits
    gathered = np.zeros((ceil_div(len(kept), per_word), words.shape[1]), np.uint32)
    for place in range(per_word):
        rows, offsets = np.divmod(kept[place::per_word] * stored_bits, 32)
        shifts = offsets.astype(np.uint32)[:, None]
        codes = words[rows] >> shifts
        spanning = offsets + stored_bits > 32
        codes[spanning] |= words[rows[spanning] + 1] << (32 - shifts[spanning])
        codes &= 2**stored_bits - 1
        codes <<= place * bits
        gathered[: len(codes)] |= codes
    return gathered.view(stored.dtype)


def _take_block_inputs(weight: BlockQuantized, kept: Indices) -> BlockQuantized:
    """Where the cut is inside a group, the groups become smaller and repeat their scales."""
    columns, order = kept, None
    if weight.order is not None:
        columns = np.flatnonzero(np.isin(weight.order, kept))
        places = np.zeros(weight.inputs, np.int32)
        places[kept] = np.arange(len(kept))
        order = places[weight.order[columns]]
    # Each run of consecutive columns must be made of whole groups.
    run_starts = np.flatnonzero(np.diff(columns, prepend=-2) != 1)
    group = math.gcd(weight.group, *run_starts.tolist(), *columns[run_starts].tolist())
    group = math.gcd(group, len(columns))
    least = weight.group if weight.number_type in _K_QUANTS else _ALIGNMENT
    if group < least:
        raise SetupError(
            f"its {weight.number_type} weights come in groups of {least} inputs, "
            f"and a part has {len(kept)} of its {weight.inputs}"
        )
    stored_groups = columns[::group] // weight.group

    def read(rows: slice) -> Blocks:
        codes, fields = weight.read(rows)
        own_fields = {name: field.take(stored_groups, 1) for name, field in fields.items()}
        return Blocks(codes.take(columns, 1), own_fields)

    return replace(weight, inputs=len(kept), group=group, read=read, order=order)


def _ascends(numbers: NDArray[Any]) -> bool:
    return bool((np.diff(numbers) >= 0).all())
