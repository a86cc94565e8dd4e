"""A weight matrix, laid out for the kernels in tiles of 16 rows.

A float tile is [columns, 16]. A quantized tile is [columns * bits / 32, 16] words, each with
consecutive columns from its low bits up, as GPTQ packs them. Beside it, each group of columns
has 16 float16 scales and 16 uint8 zero points: weight = scale * (code - zero).
Rows and columns are padded with zeros to a multiple of 32.
"""

from enum import IntEnum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from serve_app.arithmetic import ceil_div
from serve_app.kernels.cpu.dot import BLOCK
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.lookup import dequantize_rows
from serve_app.kernels.cpu.memory import Arena
from serve_app.kernels.cpu.rounding import round_tiles
from serve_app.kernels.cpu.team import Team


class NumberType(IntEnum):
    """The type of a matrix's numbers."""

    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    INT4 = 4


FLOAT_TYPES = {
    NumberType.FLOAT32: np.dtype(np.float32),
    NumberType.FLOAT16: np.dtype(np.float16),
    NumberType.BFLOAT16: np.dtype(ml_dtypes.bfloat16),
}
BITS = {NumberType.INT8: 8, NumberType.INT4: 4}
GROUP = np.dtype([("scale", np.float16, LANES), ("zero", np.uint8, LANES)])

# What compiled code knows of a matrix. `weights`, `groups`, `bias` and `order` are addresses.
_FIELDS = (
    "number_type tiles inputs columns weights tile_bytes groups groups_bytes group_shift bias order"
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
        if number_type in BITS:
            words = self.columns * BITS[number_type] // 32
            self.weights = arena.zeros((tiles, words, LANES), np.uint32)
            self.groups = arena.zeros((tiles, ceil_div(self.columns, group)), GROUP)
        else:
            self.weights = arena.zeros((tiles, self.columns, LANES), FLOAT_TYPES[number_type])
            self.groups = np.zeros((tiles, 0), GROUP)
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
        else:
            self.weights[place] = tiles

    def read(self, rows: NDArray[np.int32]) -> NDArray[np.float32]:
        """The values of some rows, as [len(rows), inputs]."""
        if self.number_type not in BITS:
            tiles, lanes = np.divmod(rows, LANES)
            return self.weights[tiles, :, lanes].astype(np.float32, copy=False)
        values = np.empty((len(rows), self.columns), np.float32)
        groups = self.groups[..., None].view(np.uint8)
        bits = BITS[self.number_type]
        dequantize_rows(self.weights, groups, bits, self.group, np.asarray(rows, np.int32), values)
        if self.order is None:
            return values
        ordered = np.zeros((len(rows), self.inputs), np.float32)
        np.add.at(ordered.T, self.order, values.T)  # padding repeats an input, times 0
        return ordered
