"""Collecting a program's instructions, and the matrices and constants that they name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.cpu.columns import Columns
from serve_app.kernels.cpu.instructions import INSTRUCTION, Instruction, Opcode, Program
from serve_app.kernels.cpu.matrix import Matrix
from serve_app.models.graph import Value


class Assembler:
    """A program that is being written."""

    def __init__(self) -> None:
        self.columns = Columns()
        self.is_gathered = False  # from here on, only the rows that need logits are computed
        self._instructions: list[Instruction] = []
        self._matrices: list[Matrix] = []
        self._constants: list[NDArray[np.float32]] = []

    def emit(self, opcode: Opcode, **operands: Any) -> None:
        self._instructions.append(Instruction(opcode, self.is_gathered, **operands))

    def constant(self, values: NDArray[np.float32]) -> int:
        start = sum(map(len, self._constants))
        self._constants.append(values.ravel())
        return start

    def temporary(self, purpose: str, *parts: int) -> int:
        """A column that is free again after the node that is being translated."""
        return self.columns.allocate(Value(parts), writer=purpose)

    def multiply(
        self, opcode: Opcode, x: int, matrices: Sequence[Matrix], output: int, **operands: Any
    ) -> None:
        """By one matrix, or by one of each expert."""
        index = len(self._matrices)
        self._matrices += matrices
        last = self._instructions[-1] if self._instructions else None
        if last and last.opcode < Opcode.ATTEND and last.output == x:  # saves the threads a barrier
            self._instructions[-1] = last._replace(matrix=index)
        else:
            self.emit(Opcode.PACK, output=x, matrix=index, **operands)
        self.emit(opcode, output=output, matrix=index, **operands)

    def program(self, adapters: NDArray[np.void]) -> Program:
        return Program(
            instructions=np.array(self._instructions, INSTRUCTION),
            matrices=np.array([matrix.descriptor() for matrix in self._matrices]),
            constants=np.concatenate(self._constants),
            adapters=adapters,
        )
