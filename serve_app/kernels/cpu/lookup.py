"""Reading rows of a quantized matrix, as an embedding does in every step."""

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import vector as v
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.jit import kernel


@kernel
def dequantize_rows(
    words: NDArray[np.uint32],  # [tiles, columns * bits / 32, 16]
    groups: NDArray[np.uint8],  # [tiles, groups, 48]
    bits: int,
    group_size: int,
    rows: NDArray[np.int32],
    out: NDArray[np.float32],  # [rows, columns]
) -> None:
    per_word = 32 // bits
    mask = (1 << bits) - 1
    for index in range(len(rows)):
        tile, lane = divmod(rows[index], LANES)
        values = out[index]
        for group in range(groups.shape[1]):
            start = group * group_size
            stored = groups[tile, group]
            v.store(values, start, v.load_float16(stored, 0))  # the codes' place serves as scratch
            scale = values[start + lane]
            zero = np.int64(stored[2 * LANES + lane])
            for word in range(
                start // per_word, min((start + group_size) // per_word, words.shape[1])
            ):
                codes = np.int64(words[tile, word, lane])
                for k in range(per_word):
                    values[word * per_word + k] = (
                        np.float32((codes >> k * bits & mask) - zero) * scale
                    )
