"""GPTQ, as auto-gptq and gptqmodel write it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.arithmetic import ceil_div
from serve_app.errors import SetupError
from serve_app.weights.formats.base import GroupQuantized, QuantizationSettings, unreadable
from serve_app.weights.tensors import Tensors

_BITS = (2, 3, 4, 8)


class Gptq:
    """A module of K inputs and N outputs is four tensors, whose shapes tell its bits and groups.

    They are `qweight` [K * bits / 32, N], `qzeros` [groups, N * bits / 32], `scales` [groups, N]
    and, except in old files, `g_idx` [K].
    """

    def __init__(self, settings: QuantizationSettings) -> None:
        layout = str(settings.get("checkpoint_format", "format") or "gptq").lower()
        if settings.get("is_marlin_format"):
            layout = "marlin"
        if layout not in ("gptq", "gptq_v2"):
            raise unreadable(f"its weights are {layout}")
        bits = settings.count("bits", "w_bit", "wbits") or 4
        if bits not in _BITS:
            raise unreadable(f"its weights have {bits} bits")
        self._stated_group_size = settings.count("group_size", "q_group_size") or 0
        self._stores_true_zeros = layout == "gptq_v2"  # the first layout stores zero - 1
        self._symmetric = settings.get("sym") is not False

    def modules(self, tensors: Tensors) -> set[str]:
        names = set(tensors)
        if any(name.endswith(".B") and f"{name[:-1]}s" in names for name in names):
            raise unreadable("its weights are marlin")
        return {name.removesuffix(".qweight") for name in names if name.endswith(".qweight")}

    def read(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> GroupQuantized:
        group_count = tensors[f"{module}.scales"].shape[0]
        zero_words = tensors.read(f"{module}.qzeros")
        width = zero_words.shape[-1]
        if tensors[f"{module}.qweight"].shape == (inputs, width):
            raise unreadable("its weights are AWQ, though its settings do not say so")
        scales = tensors.read(f"{module}.scales", (group_count, outputs)).astype(np.float16)
        bits = 32 * width // outputs
        if bits not in _BITS or zero_words.dtype != np.int32 or len(zero_words) != group_count:
            raise unreadable(f"{module} is packed as {bits} bits in {zero_words.dtype}")
        zeros = self._zero_points(zero_words.view(np.uint32), bits, outputs)
        groups = self._groups(tensors, module, inputs, group_count)

        def read_codes(some_outputs: slice) -> NDArray[Any]:
            shape = ceil_div(inputs * bits, 32), outputs
            return tensors.read(f"{module}.qweight", shape, (slice(None), some_outputs))

        return GroupQuantized(outputs, inputs, bits, scales, zeros, groups, read_codes)

    def _groups(self, tensors: Tensors, module: str, inputs: int, count: int) -> NDArray[np.int32]:
        if f"{module}.g_idx" not in tensors:
            return np.arange(inputs, dtype=np.int32) // self._group_size(inputs, count)
        groups = tensors.read(f"{module}.g_idx", (inputs,)).astype(np.int32)
        if groups.min() < 0 or groups.max() >= count:
            raise SetupError(
                f"{module}.g_idx names groups that it has no scales for; download it again"
            )
        return groups

    def _group_size(self, inputs: int, count: int) -> int:
        # A short last group hides the size, so try the stated one and the usual ones first.
        sizes = [self._stated_group_size, *(2**n for n in range(3, 14))]
        fitting = (size for size in sizes if size > 0 and ceil_div(inputs, size) == count)
        return next(fitting, ceil_div(inputs, count))

    def _zero_points(self, words: NDArray[np.uint32], bits: int, outputs: int) -> NDArray[np.uint8]:
        def unpack(packed: NDArray[np.uint32]) -> NDArray[np.uint8]:
            stream = np.unpackbits(packed.view(np.uint8), axis=1, bitorder="little")
            fields = stream[:, : outputs * bits].reshape(len(packed), outputs, bits)
            return np.packbits(fields, axis=2, bitorder="little")[..., 0]

        stored = unpack(words)
        middle = 2 ** (bits - 1)
        # Symmetric zeros are all in the middle, whichever layout the file claims to have.
        all_equal = stored.min() == stored.max()
        if self._symmetric and all_equal and stored.max() in (middle - 1, middle):
            return np.full_like(stored, middle)
        if self._stores_true_zeros:
            return stored
        if bits == 3:
            return (stored + np.uint8(1)) & np.uint8(7)
        # To whole words, since a true zero of 0 has borrowed from its neighbour.
        return unpack(words + np.uint32(0xFFFFFFFF // (2**bits - 1)))
