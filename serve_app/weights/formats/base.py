"""What a weight format is, and the kinds of weight that every format is read into."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from serve_app.arithmetic import ceil_div
from serve_app.errors import SetupError
from serve_app.weights.tensors import Tensors

_PIECE = 1 << 20  # numbers read at once, which bounds the memory that loading needs


BlockType: TypeAlias = Literal["FLOAT8", "INT8", "INT4", "INT5", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]
LOADED_BITS: dict[BlockType, tuple[float, float]] = {  # with the scales: on a CPU, and on a GPU
    "INT8": (8.75, 9),
    "INT4": (4.75, 5),
    "INT5": (5.75, 9),
    "Q4_K": (4.625, 5),
    "Q5_K": (5.625, 9),
    "Q6_K": (6.5625, 10),
    "MXFP4": (4.25, 5),
}


class Blocks(NamedTuple):
    """Some outputs of a `BlockQuantized` weight."""

    codes: NDArray[np.uint8]  # [outputs, inputs]
    fields: Mapping[str, NDArray[Any]]  # those of a group's record, each [outputs, groups, ...]


@dataclass(frozen=True)
class BlockQuantized:
    """Codes in one of the kernels' number types, whose consecutive inputs share their scales.

    kernels/cpu/number_types.py has each type's formula and fields.
    """

    outputs: int
    inputs: int
    number_type: BlockType
    group: int  # inputs: 32 times a power of two
    read: Callable[[slice], Blocks]
    bias: NDArray[Any] | None = None
    order: NDArray[np.int32] | None = None  # the input that each column takes, if not its own


@dataclass(frozen=True)
class Dense:
    """Floats, [outputs, inputs]. They are read some outputs at a time, to bound memory."""

    outputs: int
    inputs: int
    dtype: np.dtype[Any]
    read: Callable[[slice], NDArray[Any]]
    bias: NDArray[Any] | None = None
    packed: BlockQuantized | None = None  # the same numbers, for a backend that can keep them so

    @classmethod
    def of(cls, values: NDArray[Any], bias: NDArray[Any] | None = None) -> Self:
        outputs, inputs = values.shape
        return cls(outputs, inputs, values.dtype, values.__getitem__, bias)


@dataclass(frozen=True)
class GroupQuantized:
    """Integer codes: weight[output, input] = scales[g, output] * (code - zeros[g, output]).

    Here g = groups[input]. `read` gives some outputs' codes as [inputs * bits / 32, outputs]
    words, each output's as one little-endian stream of bits.
    """

    outputs: int
    inputs: int
    bits: int
    scales: NDArray[np.float16]  # [groups, outputs]
    zeros: NDArray[np.uint8]
    groups: NDArray[np.int32]  # [inputs]
    read: Callable[[slice], NDArray[Any]]
    bias: NDArray[Any] | None = None


LinearWeight: TypeAlias = Dense | GroupQuantized | BlockQuantized


class WeightFormat(Protocol):
    """One way to store linear modules. A checkpoint can have floats beside any other."""

    def modules(self, tensors: Tensors) -> set[str]:
        """Those that are stored this way."""
        ...

    def read(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> LinearWeight:
        """A module's weight, without its bias."""
        ...


@dataclass(frozen=True)
class QuantizationSettings:
    """What a checkpoint says of its quantization. Tools differ in where, and in their keys."""

    sources: Sequence[Mapping[str, Any]]  # the most trusted first

    def get(self, *aliases: str) -> Any:
        values = (source.get(key) for source in self.sources for key in aliases)
        return next((value for value in values if value is not None), None)

    def count(self, *aliases: str) -> int | None:
        value = self.get(*aliases)
        if value is not None and not str(value).removeprefix("-").isdecimal():
            raise SetupError(f"its quantization's {aliases[0]} is {value!r}, not a whole number")
        return None if value is None else int(value)


def unreadable(problem: str) -> SetupError:
    formats = "GGUF, GPTQ, AWQ, FP8, or compressed-tensors (W4A16, W8A8, FP8)"
    return SetupError(f"{problem}; use the original weights, or a checkpoint in {formats}")


def narrow_scales(scales: NDArray[Any], module: str) -> NDArray[np.float16]:
    """As `GroupQuantized` has them. That is exact for a bfloat16 of 2**-17 or more."""
    wide = scales.astype(np.float32)
    if not (np.abs(wide) <= np.finfo(np.float16).max).all():
        raise SetupError(f"{module} has a scale that is no number, or above 65504")
    return wide.astype(np.float16)


def pieces(outputs: int, numbers_each: int) -> list[slice]:
    """The outputs to read at once. Each piece starts at a multiple of 32, as a tile does."""
    step = 32 * ceil_div(max(1, _PIECE // numbers_each), 32)
    return [slice(start, min(outputs, start + step)) for start in range(0, outputs, step)]
