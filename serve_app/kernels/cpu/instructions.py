"""The instructions that `program.run_program` walks.

Each token has a row of `Scratch.values`, and an instruction's operands are columns of that row.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

NONE = -1


class Opcode(IntEnum):
    """What an instruction does. Those before `ATTEND` work on each row alone."""

    PACK = 0  # nothing but the packing, which any of these can do: see `Instruction.matrix`
    GATHER = 1  # output = input of the rows that need logits, which thereby move to the front
    # total = residual + scale * input, if there is a residual; output = the norm of that
    RMS_NORM = 2
    LAYER_NORM = 3  # its bias follows its weight
    SWIGLU = 4
    CLAMPED_SWIGLU = 5
    GEGLU = 6
    GELU = 7
    GELU_TANH = 8
    ANGLES = 9  # output = RoPE's cosines and sines, times scale
    CACHE_KV = 10  # norm and rotate the queries and keys in input, and cache keys and values
    CHOOSE = 11  # each row's experts, from the router's scores in input
    SPREAD = 12  # output = input of the row that made this choice
    COMBINE = 13  # output = the weighted sum of input over this row's choices
    ATTEND = 14
    MULTIPLY = 15  # output = the packed rows times a matrix
    ADAPT = 16  # output += input times each row's LoRA pair
    LOGITS = 17  # as MULTIPLY, but into the result
    ATTEND_ALL = 18  # an encoder's attention, to the keys and values beside the queries in input
    SORT = 19  # the choices, by expert


class Instruction(NamedTuple):
    """One stage of the kernel."""

    opcode: int
    gathered: int = False  # it works only on the rows that need logits
    by_choice: int = False  # its rows are choices of experts, and `matrix` is the first expert's
    # Columns:
    input: int = NONE
    output: int = NONE
    residual: int = NONE
    total: int = NONE
    angles: int = NONE
    keys: int = NONE
    values: int = NONE
    # Places in `Program`'s arrays:
    matrix: int = NONE  # for one that works by rows: pack its output as this matrix's input
    lora: int = NONE
    weight: int = NONE  # a norm's, attention's sinks, or RoPE's frequencies and then its long ones
    key_weight: int = NONE  # of the keys' norm, where `weight` is that of the queries'
    # Numbers:
    width: int = 0
    pairs: int = 0  # that RoPE turns, at the start of each head
    layer: int = 0
    window: int = 0
    period: int = 0  # queries grow by 1 + scale * log(1 + position // period), if it is not 0
    top_k: int = 0  # each row's choices
    normalized: int = False  # their shares add up to 1
    scale: float = 1.0
    epsilon: float = 0.0
    cap: float = 0.0  # of attention's scores, or of an activation's inputs


INSTRUCTION = np.dtype(list(Instruction.__annotations__.items()))
