"""Reading GPTQ checkpoints.

A layer of K inputs and N outputs is `qweight` [K * bits / 32, N], `qzeros` [groups, N * bits / 32],
`scales` [groups, N] and `g_idx` [K], and its weight is `scales[g] * (code - zero[g])`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import SetupError
from serve_app.weights.checkpoint import read_json
from serve_app.weights.tensors import Tensors

_ADVICE = "use a GPTQ checkpoint of 2, 3, 4 or 8 bits, or the original weights"


@dataclass(frozen=True)
class GptqSettings:
    """What the tensors' shapes cannot tell."""

    group_size: int | None = None
    stores_true_zeros: bool = False  # format gptq_v2; the first format stores zero - 1
    symmetric: bool = True
    base_name: str | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises SetupError for another kind of quantization."""
        sources = [
            read_json(folder / "config.json").get("quantization_config") or {},
            read_json(folder / "quant_config.json", required=False),
            read_json(folder / "quantize_config.json", required=False),
        ]

        def setting(*names: str) -> Any:
            values = (source.get(name) for source in reversed(sources) for name in names)
            return next((value for value in values if value is not None), None)

        method = str(setting("quant_method") or "gptq").lower()
        layout = str(setting("checkpoint_format", "format") or "gptq").lower()
        if setting("zero_point") is not None and method == "gptq":
            method = "awq"
        if setting("is_marlin_format"):
            layout = "marlin"
        if method != "gptq" or layout not in ("gptq", "gptq_v2"):
            raise SetupError(f"its weights are {layout if method == 'gptq' else method}; {_ADVICE}")
        if int(bits := setting("bits", "w_bit", "wbits") or 4) not in (2, 3, 4, 8):
            raise SetupError(f"its weights have {bits} bits; {_ADVICE}")
        group_size = setting("group_size", "q_group_size")
        return cls(
            group_size and int(group_size),
            layout == "gptq_v2",
            setting("sym") is not False,
            setting("model_file_base_name"),
        )


def is_gptq(tensors: Tensors) -> bool:
    if any(name.endswith(".B") and f"{name[:-1]}s" in tensors for name in tensors):
        raise SetupError(f"its weights are marlin; {_ADVICE}")
    return any(name.endswith(".qweight") for name in tensors)


@dataclass(frozen=True)
class GptqLayer:
    """A layer but for its codes, which are large and so are read in pieces."""

    bits: int
    scales: NDArray[np.float16]  # [groups, outputs]
    zeros: NDArray[np.uint8]
    groups: NDArray[np.int32]  # [inputs]

    @classmethod
    def read(
        cls, tensors: Tensors, name: str, settings: GptqSettings, outputs: int, inputs: int
    ) -> Self:
        count, width = tensors[f"{name}.scales"].shape[0], tensors[f"{name}.qzeros"].shape[-1]
        if tensors[f"{name}.qweight"].shape == (inputs, width):
            raise SetupError(f"its weights are awq; {_ADVICE}")
        scales = tensors.read(f"{name}.scales", (count, outputs)).astype(np.float16)
        bits = 32 * width // outputs
        words = tensors.read(f"{name}.qzeros")
        if bits not in (2, 3, 4, 8) or words.dtype != np.int32 or len(words) != count:
            raise SetupError(f"{name} is packed as {bits} bits in {words.dtype}; {_ADVICE}")
        if f"{name}.g_idx" in tensors:
            groups = tensors.read(f"{name}.g_idx", (inputs,)).astype(np.int32)
        else:
            groups = np.arange(inputs, dtype=np.int32) // _group_size(settings, inputs, count)
        if groups.min() < 0 or groups.max() >= count:
            raise SetupError(
                f"{name}.g_idx names groups that it has no scales for; download it again"
            )
        return cls(
            bits, scales, _zero_points(words.view(np.uint32), bits, outputs, settings), groups
        )


def _group_size(settings: GptqSettings, inputs: int, count: int) -> int:
    # A short last group hides the size, so try the stated one and the usual ones first.
    sizes = [settings.group_size or 0, *(2**n for n in range(3, 14))]
    fitting = (size for size in sizes if size > 0 and -(-inputs // size) == count)
    return next(fitting, -(-inputs // count))


def _zero_points(
    words: NDArray[np.uint32], bits: int, outputs: int, settings: GptqSettings
) -> NDArray[np.uint8]:
    def unpack(packed: NDArray[np.uint32]) -> NDArray[np.uint8]:
        stream = np.unpackbits(packed.view(np.uint8), axis=1, bitorder="little")
        fields = stream[:, : outputs * bits].reshape(len(packed), outputs, bits)
        return np.packbits(fields, axis=2, bitorder="little")[..., 0]

    stored, middle = unpack(words), 2 ** (bits - 1)
    # Symmetric zeros are all in the middle, whichever format the file claims to have.
    if settings.symmetric and stored.min() == stored.max() in (middle - 1, middle):
        return np.full_like(stored, middle)
    if settings.stores_true_zeros:
        return stored
    if bits == 3:
        return (stored + np.uint8(1)) & np.uint8(7)
    # To whole words, since a true zero of 0 has borrowed from its neighbour.
    return unpack(words + np.uint32(0xFFFFFFFF // (2**bits - 1)))
