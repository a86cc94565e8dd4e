"""Turning a checkpoint's linear weights into the kernels' matrices."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.context import LoadContext
from serve_app.kernels.cpu.dot import BLOCK
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.matrix import FLOAT_TYPES, Matrix, NumberType, padded
from serve_app.kernels.cpu.memory import Arena
from serve_app.kernels.cpu.repack import repack
from serve_app.weights.formats.base import (
    BlockQuantized,
    Dense,
    GroupQuantized,
    LinearWeight,
    pieces,
)

_INT8_GROUP = 128  # smaller ones would be more to read, and gain no perplexity
_BY_DTYPE = {dtype: number_type for number_type, dtype in FLOAT_TYPES.items()}


def part_starts(widths: Iterable[int]) -> list[int]:
    """Where each part of a stack starts, at a multiple of 32; and last, where the stack ends."""
    return [0, *accumulate(map(padded, widths))]


def stacks(weights: Sequence[LinearWeight]) -> list[Sequence[LinearWeight]]:
    """Weights that read one input: all in one stack if they can share a matrix, else each alone."""
    if all(_can_stack(weights[0], other) for other in weights[1:]):
        return [weights]
    return [[weight] for weight in weights]


class Packer:
    """Makes matrices of the number type that the config asks for."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        # Weights that go on to a GPU must not stay behind in a shared arena.
        self._shared_arena = Arena() if context.config.device == "cpu" else None

    def pack(self, stack: Sequence[LinearWeight], is_table: bool = False) -> Matrix:
        """One matrix for one of `stacks`. A table is an embedding or a head."""
        stack = [(isinstance(weight, Dense) and weight.packed) or weight for weight in stack]
        *starts, rows = part_starts(weight.outputs for weight in stack)
        first = stack[0]
        arena = self._shared_arena or Arena()
        if isinstance(first, GroupQuantized):
            matrix = _empty_like(first, rows, arena)
        elif isinstance(first, BlockQuantized):
            number_type = NumberType[first.number_type]
            matrix = Matrix(rows, first.inputs, number_type, arena, first.group, first.order)
        else:
            number_type = self._number_type(stack, is_table)
            group = _INT8_GROUP if number_type == NumberType.INT8 else BLOCK
            matrix = Matrix(rows, first.inputs, number_type, arena, group)
        for weight, start in zip(stack, starts, strict=True):
            if isinstance(weight, GroupQuantized):
                self._copy_codes(weight, matrix, start)
            elif isinstance(weight, BlockQuantized):
                for piece in pieces(weight.outputs, weight.inputs):
                    matrix.fill_codes(start + piece.start, *weight.read(piece))
            else:
                for piece in pieces(weight.outputs, weight.inputs):
                    matrix.fill(start + piece.start, weight.read(piece), self._context.team)
            if weight.bias is not None:
                matrix.bias[start : start + weight.outputs] = weight.bias
        self._context.team.wait()
        return matrix

    def _number_type(self, stack: Sequence[LinearWeight], is_table: bool) -> NumberType:
        config = self._context.config
        # Four bits in an embedding or a head would cost more quality than they gain speed.
        if is_table and self._context.quantized:
            return NumberType.INT8
        if config.quantize != "none":
            return NumberType[config.quantize.upper()]
        if self._context.multiplies_bfloat16:
            return NumberType.BFLOAT16_PAIRS
        if config.dtype != "auto":
            return NumberType[config.dtype.upper()]
        stored = {weight.dtype for weight in stack if isinstance(weight, Dense)}
        return _BY_DTYPE[stored.pop()] if len(stored) == 1 else NumberType.FLOAT32

    def _copy_codes(self, weight: GroupQuantized, matrix: Matrix, first_row: int) -> None:
        sources, block_groups = _arrange(weight.groups)
        scale_groups = block_groups[:: matrix.group // BLOCK]
        for piece in pieces(weight.outputs, weight.inputs // 8):
            first_tile = (first_row + piece.start) // LANES
            tiles = slice(first_tile, (first_row + padded(piece.stop)) // LANES)
            words = _pad(weight.read(piece)).view(np.uint32)
            zeros = _pad(weight.zeros[block_groups, piece])
            self._context.team.run(
                repack, words, weight.bits, sources, zeros, matrix.weights[tiles]
            )
            for field, by_group in (("scale", weight.scales), ("zero", weight.zeros)):
                values = _pad(by_group[scale_groups, piece])
                matrix.groups[field][tiles] = values.reshape(len(values), -1, LANES).swapaxes(0, 1)


def _can_stack(first: LinearWeight, second: LinearWeight) -> bool:
    if isinstance(first, BlockQuantized) and isinstance(second, BlockQuantized):
        same_type = (first.number_type, first.group) == (second.number_type, second.group)
        return same_type and first.order is None and second.order is None
    if isinstance(first, GroupQuantized) and isinstance(second, GroupQuantized):
        same_type = _code_type(first) == _code_type(second)
        return same_type and np.array_equal(first.groups, second.groups)
    return type(first) is type(second)


def _code_type(weight: GroupQuantized) -> NumberType:
    return NumberType.INT4 if weight.bits <= 4 else NumberType.INT8


def _empty_like(weight: GroupQuantized, rows: int, arena: Arena) -> Matrix:
    sources, block_groups = _arrange(weight.groups)
    order = None
    if not np.array_equal(sources, np.arange(weight.inputs)):
        # Padding repeats the input before it, which leaves its block's activation scale alone.
        real_columns = np.where(sources < 0, 0, np.arange(len(sources)))
        order = sources[np.maximum.accumulate(real_columns)]
    group = BLOCK * _blocks_per_scale(block_groups)
    return Matrix(rows, weight.inputs, _code_type(weight), arena, group, order)


def _pad(array: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(np.pad(array, ((0, 0), (0, -array.shape[1] % BLOCK))))


def _arrange(groups: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Sort inputs by group, and pad each group with -1 to whole blocks. Also each block's group."""
    sizes = np.bincount(groups)
    blocks = (sizes + BLOCK - 1) // BLOCK
    ordered = np.argsort(groups, kind="stable")
    padding = blocks * BLOCK - sizes
    sources = np.full(blocks.sum() * BLOCK, -1, np.int32)
    sources[np.arange(len(groups)) + (np.cumsum(padding) - padding)[groups[ordered]]] = ordered
    return sources, np.repeat(np.arange(len(sizes)), blocks)


def _blocks_per_scale(block_groups: NDArray[np.intp]) -> int:
    """The largest power of two at whose multiples alone the group changes."""
    changes = np.flatnonzero(np.diff(block_groups)) + 1
    common = int(np.gcd.reduce(changes)) or 1 << (len(block_groups) - 1).bit_length()
    return common & -common
