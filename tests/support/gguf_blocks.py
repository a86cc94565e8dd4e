"""Weights in each of ggml's types."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

_HALVES = {  # where a block has float16 scales, and a size that makes its weights about 0.1
    Type.Q2_K: {80: 8e-3, 82: 1.2e-2},
    Type.Q3_K: {108: 2e-3},
    Type.Q4_K: {0: 3e-4, 2: 2.3e-3},
    Type.Q5_K: {0: 1.5e-4, 2: 2.3e-3},
    Type.Q6_K: {208: 7e-5},
    Type.IQ4_XS: {0: 8e-5},
}


def quantize(values, kind):
    """The package cannot round to every type, so for some these are random blocks instead."""
    if kind not in _HALVES:
        return gguf.quantize(values, kind)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(int(np.abs(values).sum() * 1000))
    blocks = rng.integers(0, 256, (values.size // block, block_bytes), np.uint8)
    for offset, size in _HALVES[kind].items():
        scales = rng.uniform(size / 2, size, (len(blocks), 1)).astype(np.float16)
        blocks[:, offset : offset + 2] = scales.view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)
