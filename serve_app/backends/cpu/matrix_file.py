"""Packed matrices in one file, laid out as an arena lays them out in memory.

It has a key of up to 64 bytes, the arrays, their shapes as JSON, its length, and a checksum.
"""

import json
import mmap
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu.matrix import Matrix, NumberType
from serve_app.kernels.cpu.memory import ALIGNMENT, Arena


class _FilledArena(Arena):
    """An arena whose memory already holds what each array should."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._rest = memory


def write_matrices(file: IO[bytes], key: str, matrices: list[Matrix]) -> None:
    shapes = []
    pieces: list[Any] = [key.encode().ljust(ALIGNMENT)]
    for matrix in matrices:
        order = np.empty(0, np.int32) if matrix.order is None else matrix.order
        shapes.append([matrix.rows, matrix.inputs, matrix.number_type, matrix.group, len(order)])
        for array in (order, matrix.weights, matrix.groups, matrix.bias):  # as `Matrix` takes them
            pieces += [array.reshape(-1).view(np.uint8), bytes(-array.nbytes % ALIGNMENT)]
    index = json.dumps(shapes).encode()
    checksum = 0
    for piece in (*pieces, index, len(index).to_bytes(4)):
        file.write(piece)
        checksum = zlib.crc32(piece, checksum)
    file.write(checksum.to_bytes(4))


def read_matrices(path: Path, key: str) -> list[Matrix]:
    """Raises ValueError if the file is damaged, or was written under another key."""
    with path.open("rb") as file:
        if file.read(len(key)) != key.encode():
            raise ValueError("it is of other weights, settings or code")
        # Mapped, so that replicas on one machine share the weights.
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    if zlib.crc32(memory[:-4].data) != int.from_bytes(memory[-4:].data):
        raise ValueError("its checksum is wrong")
    index = memory[-8 - int.from_bytes(memory[-8:-4].data) : -8].tobytes()
    arena = _FilledArena(memory[ALIGNMENT:])
    matrices = []
    for rows, inputs, number_type, group, ordered in json.loads(index):
        order = arena.zeros((ordered,), np.int32) if ordered else None
        matrices.append(Matrix(rows, inputs, NumberType(number_type), arena, group, order))
    return matrices
