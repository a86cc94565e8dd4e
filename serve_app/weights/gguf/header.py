"""Reading a GGUF file's header, which may be cut short or lie.

Every count is checked against the bytes that are left, and against a limit, before anything of
that size is made. The `gguf` package's reader checks none, and takes seconds on a vocabulary.
"""

import math
import struct
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from serve_app.arithmetic import ceil_div
from serve_app.errors import SetupError

# Several times what the largest vocabularies and models need.
MAX_BYTES = 64 << 20
MAX_STRINGS = 1 << 21
MAX_ENTRIES = 1 << 16  # keys; and tensors

_CHUNK_BYTES = 1 << 20
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by type
_STRING = 8
_ARRAY = 9
_MAX_DIMENSIONS = 4


class TensorInfo(NamedTuple):
    """A tensor's place in its file."""

    shape: tuple[int, ...]  # in torch's order, the reverse of the file's
    type: GGMLQuantizationType
    offset: int

    @property
    def row_bytes(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block * block_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class GgufHeader(NamedTuple):
    """Arrays of numbers are NumPy's, and those of strings are lists."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(file: IO[bytes], size: int, name: str) -> GgufHeader:
    """`size` is the whole file's. Raises SetupError unless every tensor lies within it."""
    return _Reader(file, size, name).read()


class _Reader:
    """A cursor in a header, which it fetches a chunk at a time."""

    def __init__(self, file: IO[bytes], size: int, name: str) -> None:
        self._file = file
        self._size = size
        self._name = name
        self._buffer = bytearray()
        self._position = 0
        self._strings = 0

    def read(self) -> GgufHeader:
        if self._size < 4 or self._take(4) != b"GGUF":
            raise SetupError(f"{self._name} is not a GGUF file")
        version = self._number("I")
        if version not in (2, 3):
            kind = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version}"
            raise SetupError(f"{self._name} {kind}; only GGUF 2 and 3, little-endian, is read")
        tensor_count = self._count(MAX_ENTRIES, "tensors")
        key_count = self._count(MAX_ENTRIES, "keys")
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        tensors = {self._string(): self._tensor() for _ in range(tensor_count)}
        if (len(metadata), len(tensors)) != (key_count, tensor_count):
            raise self._damaged("a key or a tensor is listed twice")
        return GgufHeader(metadata, self._placed(tensors, metadata.get("general.alignment", 32)))

    def _placed(self, tensors: dict[str, TensorInfo], alignment: Any) -> dict[str, TensorInfo]:
        """With offsets from the file's start."""
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("its alignment is no power of two")
        start = ceil_div(self._position, alignment) * alignment
        in_order = sorted(tensors.values(), key=lambda info: info.offset)
        if any(info.offset % alignment for info in in_order):
            raise self._damaged("a tensor is not aligned")
        if any(a.offset + a.nbytes > b.offset for a, b in pairwise(in_order)):
            raise self._damaged("its tensors overlap")
        if in_order and (end := start + in_order[-1].offset + in_order[-1].nbytes) > self._size:
            raise self._damaged(f"it has {self._size} bytes, and its tensors need {end}")
        return {name: info._replace(offset=start + info.offset) for name, info in tensors.items()}

    def _tensor(self) -> TensorInfo:
        dimensions = self._number("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise self._damaged(f"a tensor has {dimensions} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)]))
        number = self._number("I")
        if number not in GGML_QUANT_SIZES:
            raise SetupError(
                f"{self._name} has a tensor of the unknown type {number}; use Q4_K_M or Q8_0"
            )
        kind = GGMLQuantizationType(number)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"a tensor of {kind.name} has the shape {list(shape)}")
        return TensorInfo(shape, kind, self._number("Q"))

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(self._code(kind))
        kind = self._number("I")
        if kind == _STRING:
            count = self._count(MAX_STRINGS - self._strings, "strings")
            self._strings += count
            return [self._string() for _ in range(count)]
        dtype = np.dtype(f"<{self._code(kind)}")
        return np.frombuffer(self._take(self._number("Q") * dtype.itemsize), dtype)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._damaged(f"a value has the unknown type {kind}")
        return _NUMBERS[kind]

    def _count(self, limit: int, what: str) -> int:
        """Of entries that each start with eight bytes."""
        count: int = self._number("Q")
        if count > min(limit, (self._size - self._position) // 8):
            raise self._damaged(f"it claims to list {count} {what}")
        return count

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, count: int) -> bytearray:
        end = self._position + count
        if end > len(self._buffer):
            if end > self._size:
                raise self._damaged("its header goes past its end")
            if end > MAX_BYTES:
                raise self._damaged(f"its header is longer than {MAX_BYTES >> 20} MiB")
            wanted = max(end - len(self._buffer), _CHUNK_BYTES)
            self._buffer += self._file.read(min(wanted, self._size - len(self._buffer)))
            if end > len(self._buffer):
                raise self._damaged("its header goes past its end")
        self._position = end
        return self._buffer[end - count : end]

    def _damaged(self, problem: str) -> SetupError:
        return SetupError(f"{self._name} is cut short or damaged ({problem}); download it again")
