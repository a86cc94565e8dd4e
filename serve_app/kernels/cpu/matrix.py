"""A weight matrix, laid out for the kernels in tiles of 16 rows, as `number_types.py` says.

Rows and columns are padded with zeros to a multiple of 32.
"""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from serve_app.arithmetic import ceil_div
from serve_app.kernels.cpu.dot import BLOCK, FP4_LEVELS, FP4_ZERO
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.lazy_tiles import tile_code
from serve_app.kernels.cpu.lookup import dequantize_rows
from serve_app.kernels.cpu.memory import Arena
from serve_app.kernels.cpu.number_types import (
    ENCODINGS,
    GROUP,
    Grid,
    grid_of,
    pack_codes,
    unpack_codes,
)
from serve_app.kernels.cpu.number_types import FLOAT_TYPES as FLOAT_TYPES
from serve_app.kernels.cpu.number_types import NumberType as NumberType
from serve_app.kernels.cpu.rounding import round_tiles
from serve_app.kernels.cpu.team import Team

BITS = {NumberType.INT8: 8, NumberType.INT4: 4}  # of the types that floats can be rounded to

# What compiled code knows of a matrix. Its arrays and its code are addresses.
_FIELDS = (
    "number_type tiles inputs columns weights tile_bytes groups groups_bytes group_shift "
    "bias order tile_rows tile_code wide_rows wide_code"
)
DESCRIPTOR = np.dtype([(name, np.int64) for name in _FIELDS.split()])


def padded(size: int) -> int:
    return ceil_div(size, BLOCK) * BLOCK


class Matrix:
    """A linear layer's weights and bias in tiles, which it owns. It starts as zeros.

    `group` is the columns that share a scale: 32 times a power of two. With an `order`, column i
    multiplies input order[i], which keeps act-order groups together.
    """

    def __init__(
        self,
        rows: int,
        inputs: int,
        number_type: NumberType,
        arena: Arena,
        group: int = BLOCK,
        order: NDArray[np.int32] | None = None,
    ) -> None:
        self.rows = padded(rows)
        self.inputs = padded(inputs)
        self.columns = self.inputs if order is None else len(order)
        self.number_type = number_type
        self.group = group
        self.order = order
        tiles = self.rows // LANES
        if number_type in FLOAT_TYPES:
            self.weights = arena.zeros((tiles, self.columns, LANES), FLOAT_TYPES[number_type])
            self.groups = np.zeros((tiles, 0), GROUP)
        elif number_type == NumberType.BFLOAT16_PAIRS:
            self.weights = arena.zeros((tiles, self.columns // 2, LANES, 2), ml_dtypes.bfloat16)
            self.groups = np.zeros((tiles, 0), GROUP)
        else:
            bits, record = ENCODINGS[number_type]
            if number_type == NumberType.FLOAT8:
                self.weights = arena.zeros((tiles, self.columns, LANES), np.uint8)
            else:
                self.weights = arena.zeros((tiles, self.columns * bits // 32, LANES), np.uint32)
            self.groups = arena.zeros((tiles, ceil_div(self.columns, group)), record)
        self.bias = arena.zeros((self.rows,), np.float32)

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes + self.groups.nbytes + self.bias.nbytes

    def descriptor(self) -> NDArray[np.void]:
        """Valid only while this matrix is alive."""
        fields = (
            self.number_type,
            len(self.weights),
            self.inputs,
            self.columns,
            self.weights.ctypes.data,
            self.weights[0].nbytes,
            self.groups.ctypes.data,
            self.groups[0].nbytes,
            (self.group // BLOCK).bit_length() - 1,
            self.bias.ctypes.data,
            0 if self.order is None else self.order.ctypes.data,
            *tile_code(self.number_type),
        )
        return np.array(fields, DESCRIPTOR)

    def fill(self, first_row: int, values: NDArray[Any], team: Team) -> None:
        """Store rows from `first_row`, a multiple of 32, on; rounded if the matrix is quantized."""
        rows, columns = values.shape
        if (rows, columns) != (padded(rows), self.columns):
            values = np.pad(values, ((0, padded(rows) - rows), (0, self.columns - columns)))
        tiles = values.reshape(-1, LANES, self.columns).transpose(0, 2, 1)
        place = slice(first_row // LANES, first_row // LANES + len(tiles))
        if self.number_type in BITS:
            floats = np.ascontiguousarray(tiles, np.float32)
            groups = self.groups[place, :, None].view(np.uint8)
            bits = BITS[self.number_type]
            work = np.empty((team.size, self.group, LANES), np.float32)
            team.run(round_tiles, floats, bits, self.weights[place], groups, work)
        elif self.number_type == NumberType.BFLOAT16_PAIRS:
            self.weights[place] = values.reshape(len(tiles), LANES, -1, 2).swapaxes(1, 2)
        else:
            self.weights[place] = tiles

    def fill_codes(
        self, first_row: int, codes: NDArray[np.uint8], fields: Mapping[str, NDArray[Any]]
    ) -> None:
        """As `fill`, for rows that are quantized already. A field is [rows, groups, ...]."""
        rows, columns = codes.shape
        place = slice(first_row // LANES, (first_row + padded(rows)) // LANES)

        def tiled(values: NDArray[Any]) -> NDArray[Any]:
            whole = np.zeros((padded(rows), *values.shape[1:]), values.dtype)
            whole[:rows] = values
            return np.moveaxis(whole.reshape(-1, LANES, *values.shape[1:]), 1, -1)

        codes = np.pad(codes, ((0, 0), (0, self.columns - columns)))
        if self.number_type == NumberType.FLOAT8:
            self.weights[place] = tiled(codes)
        else:
            self.weights[place] = tiled(pack_codes(codes, ENCODINGS[self.number_type].bits))
        for name, values in fields.items():
            self.groups[name][place] = tiled(values)

    def codes(self, rows: NDArray[np.integer]) -> NDArray[Any]:
        """Some rows' numbers before `grid` is applied, as [len(rows), columns]."""
        tiles, lanes = np.divmod(rows, LANES)
        stored: NDArray[Any] = self.weights[tiles, :, lanes]
        if self.number_type == NumberType.FLOAT8:
            stored = stored.view(ml_dtypes.float8_e4m3fn)
        if self.number_type < NumberType.INT8:
            return stored.reshape(len(rows), self.columns)
        codes = unpack_codes(stored, ENCODINGS[self.number_type].bits)
        if self.number_type == NumberType.MXFP4:
            return np.add(FP4_LEVELS, FP4_ZERO).astype(np.uint8)[codes]
        return codes

    def grid(self, rows: NDArray[np.integer]) -> Grid:
        return grid_of(self.groups, self.group, rows)

    def read(self, rows: NDArray[np.int32]) -> NDArray[np.float32]:
        """The values of some rows, as [len(rows), inputs]."""
        if self.number_type not in ENCODINGS:
            return self.codes(rows).astype(np.float32, copy=False)
        values = self._dequantize(np.asarray(rows, np.int32))
        if self.order is None:
            return values
        ordered = np.zeros((len(rows), self.inputs), np.float32)
        np.add.at(ordered.T, self.order, values.T)  # padding repeats an input, times 0
        return ordered

    def _dequantize(self, rows: NDArray[np.int32]) -> NDArray[np.float32]:
        if self.number_type in BITS:
            out = np.empty((len(rows), self.columns), np.float32)
            groups = self.groups[..., None].view(np.uint8)
            words = self.weights.view()
            # As when they are mapped from disk, or Numba would compile again for that.
            words.flags.writeable = groups.flags.writeable = False
            dequantize_rows(words, groups, BITS[self.number_type], self.group, rows, out)
            return out
        grid = self.grid(rows)

        def by_column(values: NDArray[Any]) -> NDArray[np.float32]:
            return values.astype(np.float32).repeat(grid.group, 1)[:, : self.columns]

        levels = self.codes(rows).astype(np.float32) - by_column(grid.zeros)
        scaled = levels * by_column(grid.scales)
        return scaled if grid.minimums is None else scaled - by_column(grid.minimums)
