"""AWQ, as autoawq writes it. Its activation scales are already folded into the weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.arithmetic import ceil_div
from serve_app.weights.formats.base import (
    GroupQuantized,
    QuantizationSettings,
    narrow_scales,
    unreadable,
)
from serve_app.weights.tensors import Tensors

_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)  # of a word's eight outputs


class Awq:
    """A module of K inputs and N outputs has GPTQ's tensors, but packed along N.

    They are `qweight` [K, N / 8], `qzeros` [groups, N / 8] and `scales` [groups, N].
    """

    def __init__(self, settings: QuantizationSettings) -> None:
        layout = str(settings.get("version", "checkpoint_format", "format") or "gemm").lower()
        if settings.get("backend") == "llm-awq":
            layout = "llm-awq"
        if layout != "gemm":
            raise unreadable(f"its weights are AWQ in the layout {layout}, not gemm")
        bits = settings.get("bits", "w_bit") or 4
        if bits != 4:
            raise unreadable(f"its weights are AWQ of {bits} bits, not 4")
        if settings.get("zero_point") is False:
            raise unreadable("its weights are AWQ with no zero points")
        self._group_size = settings.count("group_size", "q_group_size") or 128

    def modules(self, tensors: Tensors) -> set[str]:
        return {name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")}

    def read(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> GroupQuantized:
        group_size = self._group_size if self._group_size > 0 else inputs
        group_count = ceil_div(inputs, group_size)
        words = ceil_div(outputs, 8)
        scales = narrow_scales(tensors.read(f"{module}.scales", (group_count, outputs)), module)
        zeros = _unpack(tensors.read(f"{module}.qzeros", (group_count, words), dtype="I32"))
        groups = np.arange(inputs, dtype=np.int32) // group_size

        def read_codes(some_outputs: slice) -> NDArray[Any]:
            part = slice(None), slice(some_outputs.start // 8, ceil_div(some_outputs.stop, 8))
            codes = _unpack(tensors.read(f"{module}.qweight", (inputs, words), part, dtype="I32"))
            codes = np.pad(codes, ((0, -inputs % 8), (0, 0)))
            pairs = codes[0::2] | codes[1::2] << 4
            return np.ascontiguousarray(pairs.T).view(np.uint32).T

        return GroupQuantized(outputs, inputs, 4, scales, zeros, groups, read_codes)


def _unpack(words: NDArray[np.int32]) -> NDArray[np.uint8]:
    nibbles = words.view(np.uint32)[..., None] >> _SHIFTS & 15
    return nibbles.astype(np.uint8).reshape(len(words), -1)
