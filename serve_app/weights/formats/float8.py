"""FP8 (e4m3), with a scale for each block of weights, each output or the whole module."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.arithmetic import ceil_div
from serve_app.errors import SetupError
from serve_app.weights.formats.base import BlockQuantized, Blocks, QuantizationSettings, unreadable
from serve_app.weights.tensors import Tensors

_SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # either multiplies, despite the first's name
_NAN = 0x7F  # without the sign


class Float8:
    """A module is `weight` [outputs, inputs], and a tensor of scales.

    Scales for activations and for the KV cache are not read, since neither becomes FP8 here.
    """

    def __init__(self, settings: QuantizationSettings) -> None:
        kind = settings.get("fmt") or "e4m3"
        if kind not in ("e4m3", "float8_e4m3fn"):
            raise unreadable(f"its weights are FP8 of the kind {kind}, not e4m3")
        self._block = checked_block(settings.get("weight_block_size"))

    def modules(self, tensors: Tensors) -> set[str]:
        parts = (name.rpartition(".") for name in tensors)
        return {module for module, _, last in parts if last in _SCALE_NAMES}

    def read(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> BlockQuantized:
        return read_float8(tensors, module, outputs, inputs, self._block)


def checked_block(size: Any) -> Sequence[int] | None:
    """The outputs and inputs that share a scale, if the settings state them."""
    if size is None:
        return None
    is_pair = isinstance(size, list) and len(size) == 2
    if not (is_pair and all(isinstance(n, int) and n > 0 for n in size) and size[1] % 32 == 0):
        raise unreadable(f"its FP8 blocks are {size}, whose width is no multiple of 32")
    return tuple(size)


def read_float8(
    tensors: Tensors, module: str, outputs: int, inputs: int, block: Sequence[int] | None
) -> BlockQuantized:
    name = next(name for last in _SCALE_NAMES if (name := f"{module}.{last}") in tensors)
    header = tensors[name]
    if header.float_type is None:
        raise unreadable(f"{name} is stored as {header.dtype}")
    whole_row = max(32, 1 << (inputs - 1).bit_length())
    # The last blocks may be short, so only the settings can tell a block's size.
    if block:
        height, width = block
        shape = ceil_div(outputs, height), ceil_div(inputs, width)
        scales = tensors.read(name, shape)
    elif header.size == 1:
        height, width = outputs, whole_row
        scales = tensors.read(name).reshape(1, 1)
    else:
        height, width = 1, whole_row
        scales = tensors.read(name, (outputs, 1))
    group = math.gcd(width, whole_row)
    scales = scales.astype(np.float32)[:, np.arange(0, inputs, group) // width]

    def read_blocks(some_outputs: slice) -> Blocks:
        weight = f"{module}.weight"
        stored = tensors.read(weight, (outputs, inputs), some_outputs, dtype="F8_E4M3")
        codes: NDArray[np.uint8] = stored.view(np.uint8)
        if (codes & _NAN).max() == _NAN:  # the kernels would read it as 480
            raise SetupError(f"{weight} holds a NaN; download it again")
        return Blocks(codes, {"scale": scales[np.arange(outputs)[some_outputs] // height]})

    return BlockQuantized(outputs, inputs, "FLOAT8", group, read_blocks)
