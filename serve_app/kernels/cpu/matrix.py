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

from serve_app.kernels.cpu.dot import BLOCK
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.memory import Arena
from serve_app.kernels.cpu.rounding import round_tiles
from serve_app.kernels.cpu.team import Team


class Format(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    INT4 = 4


FLOAT_TYPES = {
    Format.FLOAT32: np.dtype(np.float32),
    Format.FLOAT16: np.dtype(np.float16),
    Format.BFLOAT16: np.dtype(ml_dtypes.bfloat16),
}
BITS = {Format.INT8: 8, Format.INT4: 4}
GROUP = np.dtype([("scale", np.float16, LANES), ("zero", np.uint8, LANES)])

# What compiled code knows of a matrix. `weights`, `groups`, `bias` and `order` are addresses.
_FIELDS = (
    "format tiles inputs columns weights tile_bytes groups groups_bytes group_shift bias order"
)
DESCRIPTOR = np.dtype([(name, np.int64) for name in _FIELDS.split()])


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


class Matrix:
    """Starts as zeros. `group` is the columns that share a scale: 32 times a power of two.

    With an `order`, column i multiplies input order[i], which keeps act-order groups together.
    """

    def __init__(
        self,
        rows: int,
        inputs: int,
        format: Format,
        arena: Arena,
        group: int = BLOCK,
        order: NDArray[np.int32] | None = None,
    ) -> None:
        self.rows, self.inputs = padded(rows), padded(inputs)
        self.columns = self.inputs if order is None else len(order)
        self.format, self.group, self.order = format, group, order
        tiles = self.rows // LANES
        if format in BITS:
            words = self.columns * BITS[format] // 32
            self.weights = arena.zeros((tiles, words, LANES), np.uint32)
            self.groups = arena.zeros((tiles, -(-self.columns // group)), GROUP)
        else:
            self.weights = arena.zeros((tiles, self.columns, LANES), FLOAT_TYPES[format])
            self.groups = np.zeros((tiles, 0), GROUP)
        self.bias = arena.zeros((self.rows,), np.float32)

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes + self.groups.nbytes + self.bias.nbytes

    def descriptor(self) -> NDArray[np.void]:
        """Valid only while this matrix is alive."""
        fields = (
            self.format,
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
        """Store rows from `first_row`, a multiple of 32, on; rounded if the format is quantized."""
        rows, columns = values.shape
        if (rows, columns) != (padded(rows), self.columns):
            values = np.pad(values, ((0, padded(rows) - rows), (0, self.columns - columns)))
        tiles = values.reshape(-1, LANES, self.columns).transpose(0, 2, 1)
        place = slice(first_row // LANES, first_row // LANES + len(tiles))
        if self.format in BITS:
            floats = np.ascontiguousarray(tiles, np.float32)
            groups = self.groups[place, :, None].view(np.uint8)
            bits = BITS[self.format]
            work = np.empty((team.size, self.group, LANES), np.float32)
            team.run(round_tiles, floats, bits, self.weights[place], groups, work)
        else:
            self.weights[place] = tiles

    def read(self, rows: NDArray[np.int32]) -> NDArray[np.float32]:
        """The values of some rows, as [len(rows), inputs]."""
        tiles, lanes = np.divmod(rows, LANES)
        stored = self.weights[tiles, :, lanes]
        if self.format not in BITS:
            return stored.astype(np.float32)
        codes = stored.view(np.uint8)
        if self.format == Format.INT4:
            codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(rows), -1)
        scale, zero = (
            self.groups[field][tiles, :, lanes].astype(np.float32).repeat(self.group, axis=1)
            for field in ("scale", "zero")
        )
        values: NDArray[np.float32] = (codes - zero[:, : self.columns]) * scale[:, : self.columns]
        if self.order is None:
            return values
        ordered = np.zeros((len(rows), self.inputs), np.float32)
        np.add.at(ordered.T, self.order, values.T)  # padding repeats an input, times 0
        return ordered
