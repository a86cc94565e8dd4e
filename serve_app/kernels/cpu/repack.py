"""Moving codes that are quantized already into tiles."""

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.jit import kernel
from serve_app.kernels.cpu.team import START, STOP, Worker, claim, start_helpers


@kernel
def repack(
    worker: Worker,
    stream: NDArray[np.uint32],  # [inputs * bits / 32, rows]: each row's codes as a bit stream
    bits: int,
    sources: NDArray[np.int32],  # [columns]: the input that each takes, or -1 for padding
    zeros: NDArray[np.uint8],  # [columns / 32, rows]: the code that padding gets
    tiles: NDArray[np.uint32],  # [rows / 16, columns * (4 or 8) / 32, 16], zeroed
) -> None:
    start_helpers(worker)
    width = 32 * tiles.shape[1] // len(sources)
    mask = (1 << bits) - 1
    while claim(worker, len(tiles)):
        for tile in range(worker[START], worker[STOP]):
            first = tile * LANES
            for column in range(len(sources)):
                word = tiles[tile, column * width // 32]
                shift = column * width % 32
                if sources[column] < 0:
                    for lane in range(LANES):
                        word[lane] |= np.int64(zeros[column // 32, first + lane]) << shift
                    continue
                index, offset = divmod(sources[column] * bits, 32)
                # A 3-bit code can continue in the next word.
                low, high = stream[index][first:], stream[index + (offset + bits > 32)][first:]
                for lane in range(LANES):
                    both = np.int64(low[lane]) | np.int64(high[lane]) << 32
                    word[lane] |= (both >> offset & mask) << shift
