"""From ggml's blocks of quantized weights to the codes and scales that the kernels take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import quants
from gguf.constants import GGML_QUANT_SIZES
from gguf.constants import GGMLQuantizationType as Type
from numpy.typing import NDArray

from serve_app.weights.formats import mxfp4
from serve_app.weights.formats.base import Blocks, BlockType

Bytes = NDArray[Any]  # uint8, which NumPy's stubs lose in a shift or a mask


class Decoder(NamedTuple):
    """How one of ggml's types becomes one of the kernels'."""

    number_type: BlockType
    group: int
    decode: Callable[[Bytes], Blocks]  # of [rows, blocks, a block's bytes]


def can_dequantize(kind: Type) -> bool:
    try:
        quants.dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def decoder_of(kind: Type) -> Decoder:
    return _EXACT.get(kind, _EXACT[Type.Q8_0])


def decode(rows: Bytes, kind: Type) -> Blocks:
    """`rows` are as the file has them. A type that no kernel has is rounded to Q8_0."""
    if kind not in _EXACT:
        rows = quants.quantize(quants.dequantize(rows, kind), Type.Q8_0)
        kind = Type.Q8_0
    codes, fields = _EXACT[kind].decode(rows.reshape(len(rows), -1, GGML_QUANT_SIZES[kind][1]))
    return Blocks(codes.reshape(len(rows), -1), fields)


def _q8_0(blocks: Bytes) -> Blocks:
    return _centered(blocks[..., 2:] ^ 128, blocks, 128)


def _q4_0(blocks: Bytes) -> Blocks:
    return _centered(_split(blocks[..., 2:], 4, 16), blocks, 8)


def _q5_0(blocks: Bytes) -> Blocks:
    high = np.unpackbits(blocks[..., 2:6], axis=-1, bitorder="little")
    return _centered(_split(blocks[..., 6:], 4, 16) | high << 4, blocks, 16)


def _q4_k(blocks: Bytes) -> Blocks:
    return Blocks(_split(blocks[..., 16:], 4, 32), _scales_and_minimums(blocks))


def _q5_k(blocks: Bytes) -> Blocks:
    codes = _split(blocks[..., 48:], 4, 32) | _split(blocks[..., 16:48], 1, 32) << 4
    return Blocks(codes, _scales_and_minimums(blocks))


def _q6_k(blocks: Bytes) -> Blocks:
    codes = _split(blocks[..., :128], 4, 64) | _split(blocks[..., 128:192], 2, 32) << 4
    scales = blocks[..., 192:208].view(np.int8)
    return Blocks(codes, {"scale": _float16(blocks, 208), "scales": scales})


def _mxfp4(blocks: Bytes) -> Blocks:
    return mxfp4.as_blocks(_split(blocks[..., 1:], 4, 16), blocks[..., 0])


def _centered(codes: Bytes, blocks: Bytes, zero: int) -> Blocks:
    zeros = np.full(blocks.shape[:2], zero, np.uint8)
    return Blocks(codes, {"scale": _float16(blocks, 0), "zero": zeros})


def _scales_and_minimums(blocks: Bytes) -> dict[str, NDArray[Any]]:
    """Eight of each, of 6 bits. The last four have their high bits above the first four."""
    scales, minimums, nibbles = np.split(blocks[..., 4:16], 3, axis=-1)
    return {
        "scale": _float16(blocks, 0),
        "minimum": _float16(blocks, 2),
        "scales": np.concatenate([scales & 63, nibbles & 15 | scales >> 6 << 4], -1),
        "minimums": np.concatenate([minimums & 63, nibbles >> 4 | minimums >> 6 << 4], -1),
    }


def _split(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` of bytes holds its first `run` numbers in its lowest bits, and so on upwards."""
    runs = packed.reshape(*packed.shape[:2], -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (runs >> shifts & (1 << bits) - 1).reshape(*packed.shape[:2], -1)


def _float16(blocks: Bytes, offset: int) -> NDArray[np.float16]:
    return blocks[..., offset : offset + 2].view(np.float16)[..., 0]


_EXACT = {
    Type.Q8_0: Decoder("INT8", 32, _q8_0),
    Type.Q4_0: Decoder("INT4", 32, _q4_0),
    Type.Q5_0: Decoder("INT5", 32, _q5_0),
    Type.Q4_K: Decoder("Q4_K", 256, _q4_k),
    Type.Q5_K: Decoder("Q5_K", 256, _q5_k),
    Type.Q6_K: Decoder("Q6_K", 256, _q6_k),
    Type.MXFP4: Decoder("MXFP4", 32, _mxfp4),
}
