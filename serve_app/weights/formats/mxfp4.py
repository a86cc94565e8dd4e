"""MXFP4, in which gpt-oss has its experts: floats of 4 bits, and a power of two for each 32."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import SetupError
from serve_app.weights.formats.base import BlockQuantized, Blocks, QuantizationSettings
from serve_app.weights.tensors import Tensors

_BLOCK = 32
_NAN = 255
_STORED = {"gate_up_proj_blocks": ("gate_proj", "up_proj"), "down_proj_blocks": ("down_proj",)}
_MODULE = re.compile(r"(.*)\.(\d+)\.(gate|up|down)_proj")


class Mxfp4:
    """Shows a layer's experts as ordinary modules, such as `experts.3.gate_proj`.

    E experts of N outputs and K inputs are stored together, as `_blocks` [E, N, K / 32, 16],
    `_scales` [E, N, K / 32] and `_bias` [E, N]. The outputs of gate and up alternate.
    """

    def __init__(self, settings: QuantizationSettings) -> None:
        """It has no settings that the tensors do not tell."""

    def modules(self, tensors: Tensors) -> set[str]:
        parts = (name.rpartition(".") for name in tensors)
        return {
            f"{experts}.{index}.{module}"
            for experts, _, last in parts
            for module in _STORED.get(last, ())
            for index in range(tensors[f"{experts}.{last}"].shape[0])
        }

    def read(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> BlockQuantized:
        experts, number, kind = _MODULE.findall(module)[0]
        expert = slice(int(number), int(number) + 1)
        name = f"{experts}.down_proj" if kind == "down" else f"{experts}.gate_up_proj"
        step = 1 if kind == "down" else 2
        first = 1 if kind == "up" else 0
        shape = tensors[f"{name}_blocks"].shape[0], step * outputs, inputs // _BLOCK

        def own_rows(
            ending: str, shape: tuple[int, ...], rows: slice, dtype: str | None = "U8"
        ) -> NDArray[Any]:
            part = expert, slice(step * rows.start, step * rows.stop)
            return tensors.read(f"{name}_{ending}", shape, part, dtype)[0, first::step]

        def read_blocks(rows: slice) -> Blocks:
            pairs = own_rows("blocks", (*shape, _BLOCK // 2), rows)
            codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)
            return as_blocks(codes, own_rows("scales", shape, rows))

        bias = own_rows("bias", shape[:2], slice(0, outputs), dtype=None)
        return BlockQuantized(outputs, inputs, "MXFP4", _BLOCK, read_blocks, bias)


def as_blocks(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> Blocks:
    if exponents.max() == _NAN:
        raise SetupError("one of its MXFP4 scales is a NaN; download it again")
    return Blocks(codes, {"exponent": exponents})
