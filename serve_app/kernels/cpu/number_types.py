"""The types of a matrix's numbers, and how each lies in a tile of 16 rows.

A tile of floats is [columns, 16], or in pairs [columns / 2, 16, 2].
A tile of integer codes is [columns * bits / 32, 16] words.
With 4 or 8 bits, a word has consecutive columns from its low bits up, as GPTQ packs them. With 5
or 6, each 32 columns have four such words of their low nibbles, and then a word for each further
bit. Beside a quantized tile is a record for each group of columns, which has its scales.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu.dot import BLOCK, FP4_ZERO
from serve_app.kernels.cpu.emit import LANES


class NumberType(IntEnum):
    """Those from INT8 on multiply activations of 8 bits. Q4_K to Q6_K are ggml's K-quants."""

    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    BFLOAT16_PAIRS = 3  # for the processor's own product, which takes activations of bfloat16
    FLOAT8 = 4  # e4m3: weight = scale * code
    INT8 = 5  # weight = scale * (code - zero)
    INT4 = 6
    INT5 = 7
    Q4_K = 8  # weight = scale * scales[i] * code - minimum * minimums[i], in a group's block i
    Q5_K = 9
    Q6_K = 10  # weight = scale * scales[i] * (code - 32), in a group's half block i
    MXFP4 = 11  # weight = 2 ** (exponent - 128) * FP4_LEVELS[code]


SUPER_BLOCK = 256  # the columns in a K-quant's group
Q6_K_ZERO = 32

FLOAT_TYPES = {
    NumberType.FLOAT32: np.dtype(np.float32),
    NumberType.FLOAT16: np.dtype(np.float16),
    NumberType.BFLOAT16: np.dtype(ml_dtypes.bfloat16),
}
GROUP = np.dtype([("scale", np.float16, LANES), ("zero", np.uint8, LANES)])
FLOAT8_GROUP = np.dtype([("scale", np.float32, LANES)])
MXFP4_GROUP = np.dtype([("exponent", np.uint8, LANES)])
Q4_K_GROUP = np.dtype(
    [
        ("scale", np.float16, LANES),
        ("minimum", np.float16, LANES),
        ("scales", np.uint8, (SUPER_BLOCK // BLOCK, LANES)),
        ("minimums", np.uint8, (SUPER_BLOCK // BLOCK, LANES)),
    ]
)
Q6_K_GROUP = np.dtype(
    [("scale", np.float16, LANES), ("scales", np.int8, (2 * SUPER_BLOCK // BLOCK, LANES))]
)


class Encoding(NamedTuple):
    """What a quantized type stores."""

    bits: int  # of a code
    record: np.dtype[Any]  # of a group


ENCODINGS = {
    NumberType.FLOAT8: Encoding(8, FLOAT8_GROUP),
    NumberType.INT8: Encoding(8, GROUP),
    NumberType.INT4: Encoding(4, GROUP),
    NumberType.INT5: Encoding(5, GROUP),
    NumberType.Q4_K: Encoding(4, Q4_K_GROUP),
    NumberType.Q5_K: Encoding(5, Q4_K_GROUP),
    NumberType.Q6_K: Encoding(6, Q6_K_GROUP),
    NumberType.MXFP4: Encoding(4, MXFP4_GROUP),
}


class Grid(NamedTuple):
    """Any type's scales on one level: weight = scale * (code - zero) - minimum.

    Each array is [rows, groups].
    """

    group: int  # columns
    scales: NDArray[Any]
    zeros: NDArray[np.uint8]
    minimums: NDArray[np.float32] | None = None


def grid_of(records: NDArray[np.void], group: int, rows: NDArray[np.integer]) -> Grid:
    """`records` are a matrix's, [tiles, groups]."""
    tiles, lanes = np.divmod(rows, LANES)

    def field(name: str) -> NDArray[Any]:
        values: NDArray[Any] = records[name][tiles, ..., lanes]
        return values

    def both_levels(name: str) -> NDArray[np.float32]:
        outer = field(name).astype(np.float32)
        products: NDArray[np.float32] = outer[..., None] * field(f"{name}s")
        return products.reshape(len(rows), -1)

    if records.dtype == GROUP:
        return Grid(group, field("scale"), field("zero"))
    if records.dtype == FLOAT8_GROUP:
        scales = field("scale")
        return Grid(group, scales, np.zeros(scales.shape, np.uint8))
    if records.dtype == MXFP4_GROUP:
        scales = np.ldexp(np.float32(1), field("exponent").astype(np.int32) - 128)
        return Grid(group, scales, np.full(scales.shape, FP4_ZERO, np.uint8))
    scales = both_levels("scale")
    if records.dtype == Q6_K_GROUP:
        return Grid(BLOCK // 2, scales, np.full(scales.shape, Q6_K_ZERO, np.uint8))
    return Grid(BLOCK, scales, np.zeros(scales.shape, np.uint8), both_levels("minimum"))


def pack_codes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint32]:
    """[rows, columns] to [rows, words]."""
    if bits == 8:
        return np.ascontiguousarray(codes).view(np.uint32)
    blocks = codes.reshape(len(codes), -1, BLOCK)
    evens, odds = blocks[..., 0::2], blocks[..., 1::2]
    low = np.ascontiguousarray(evens & 15 | odds << 4).view(np.uint32)
    high = np.zeros((*low.shape[:2], bits - 4), np.uint32)
    if bits > 4:
        halves = [np.ascontiguousarray(half >> 4).view(np.uint32) for half in (evens, odds)]
        for line in range(8):
            word, shift = divmod(line * (bits - 4), 8)
            high[..., word] |= halves[line % 2][..., line // 2] << shift
    return np.concatenate([low, high], 2).reshape(len(codes), -1)


def unpack_codes(words: NDArray[np.uint32], bits: int) -> NDArray[np.uint8]:
    """The inverse of `pack_codes`."""
    words = np.ascontiguousarray(words)
    if bits == 8:
        return words.view(np.uint8)
    blocks = words.view(np.uint8).reshape(len(words), -1, bits, 4)
    low = blocks[:, :, :4]
    lines = np.stack([low & 15, low >> 4], 3)  # [rows, blocks, words, even and odd, bytes]
    if bits > 4:
        shifts = np.arange(0, 8, bits - 4, dtype=np.uint8)[:, None]
        high = blocks[:, :, 4:, None] >> shifts & (1 << bits - 4) - 1
        lines |= high.reshape(lines.shape) << 4
    return lines.swapaxes(3, 4).reshape(len(words), -1)
