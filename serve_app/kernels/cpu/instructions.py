"""The instructions that `program.run_program` walks, and the memory that they work on.

Each token has a row of `Scratch.values`, and an instruction's operands are columns of that row.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu.experts import Routing

Floats = NDArray[np.float32]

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
    CACHE_KV = 10  # norm and rotate the queries in input and any keys, and cache keys and values
    CHOOSE = 11  # each row's experts, from the router's scores in input
    SPREAD = 12  # output = input of the row that made this choice
    COMBINE = 13  # output = the weighted sum of input over this row's choices
    COPY = 14  # output = scale * input
    ADD = 15  # nothing but the sum that a norm starts with
    PRODUCT = 16  # output = input * values * scale, number by number
    GATE = 17  # output = input * sigmoid(values)
    GATE_ALL = 18  # the same, with one number in values
    UNZIP = 19  # input has a layer's queries and gates head by head; output and values get each
    CONVOLVE = 20  # see `delta.convolve`
    ATTEND = 32
    MULTIPLY = 33  # output = the packed rows times a matrix
    ADAPT = 34  # output += input times each row's LoRA pair
    LOGITS = 35  # as MULTIPLY, but into the result
    ATTEND_ALL = 36  # an encoder's attention, to the keys and values beside the queries in input
    SORT = 37  # the choices, by expert
    DELTA = 38  # see `delta.update`; values has its gates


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
    strengths: int = NONE  # of the delta rule's updates, before their sigmoid
    steps: int = NONE  # of its decay, before their softplus
    # Places in `Program`'s arrays:
    matrix: int = NONE  # for one that works by rows: pack its output as this matrix's input
    lora: int = NONE
    # A norm's weight; sinks; experts' scales; or RoPE's frequencies and then its long ones:
    weight: int = NONE
    key_weight: int = NONE  # the keys' norm's; the axis of each of RoPE's pairs; or decay rates
    value_weight: int = NONE  # the values' norm's, or the biases of the decay's steps
    # Numbers:
    width: int = 0
    pairs: int = 0  # that RoPE turns, at the start of each head
    key_heads: int = 0  # of the delta rule, where `width` is that of a key
    value_heads: int = 0
    value_width: int = 0
    taps: int = 0
    layer: int = 0
    window: int = 0
    period: int = 0  # queries grow by 1 + scale * log(1 + position // period), if it is not 0
    sees_ahead: int = False  # a picture's tokens see its later ones
    top_k: int = 0  # each row's choices
    normalized: int = False  # their shares add up to 1
    scale: float = 1.0
    epsilon: float = 0.0
    cap: float = 0.0  # of attention's scores, or of an activation's inputs


INSTRUCTION = np.dtype(list(Instruction.__annotations__.items()))


class Program(NamedTuple):
    """A model, as the kernel takes it."""

    instructions: NDArray[np.void]
    matrices: NDArray[np.void]  # descriptors
    constants: Floats  # the norms' weights, the sinks and RoPE's frequencies, end to end
    adapters: NDArray[np.void]  # [linear ops, adapters, 2] descriptors of LoRA's A and B


class Scratch(NamedTuple):
    """The kernel's working memory."""

    values: Floats  # [rows, columns]
    packed: Floats  # [rows, widest input]: the input of the next product
    low_rank: Floats  # [rows, highest rank]
    heads: Floats  # [threads, room for one head of one sequence], for `ATTEND_ALL`
    routing: Routing
    nanoseconds: NDArray[np.int64]  # by kind of work, summed over all steps
