"""How weights lie on a GPU, and what the kernels that multiply by them compute, in plain torch.

MPS runs this, and so does a GPU on a mismatch. The functions have namesakes in `kernels.cuda`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

Kind: TypeAlias = Literal["int4", "int8", "fp4", "fp8", "floats"]

TILE = 128  # the columns of 16 words of 4-bit codes
FLOAT8_MAX = 448.0
TENSOR_FIELDS = {"codes": 0, "scales": 1, "order": 0, "bias": 0}  # with their matrices' dimension
_FP4_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_PIECE = 1 << 24  # weights that are unpacked at once


class PackedWeight(NamedTuple):
    """Matrices of one shape, one below the other. A row is an output.

    Each `group` of a row's columns has a record in `scales`, and a weight is
    - for int4 and int8, scale * (code - zero), from a record (scale, zero) of the inputs' type;
    - for those with a `center`, scale * (code - center) + offset, from a record (scale, offset);
    - for fp4 (e2m1) and fp8 (e4m3), scale * code, from a record of one float32.
    """

    kind: Kind
    codes: Tensor  # [rows, columns] of bytes or floats; for 4 bits, the words of `pack_nibbles`
    inputs: int
    scales: Tensor | None = None  # [groups, rows, record]
    group: int = TILE  # 16 times a power of two
    center: int = 0
    order: Tensor | None = None  # int32 [matrices, columns]: each one's input, if not its own
    bias: Tensor | None = None  # [rows]
    matrices: int = 1

    @property
    def outputs(self) -> int:
        return len(self.codes) // self.matrices

    @property
    def columns(self) -> int:
        return self.inputs if self.order is None else self.order.shape[1]

    @property
    def variant(self) -> tuple[object, ...]:
        """Weights of one variant run the same compiled code, and can be stacked."""
        options = self.order is None, self.bias is None, self.group, self.center
        return self.kind, self.codes.shape, self.codes.device, self.inputs, self.columns, *options

    def matrix(self, index: int) -> "PackedWeight":
        rows = slice(index * self.outputs, (index + 1) * self.outputs)
        return self._replace(
            codes=self.codes[rows],
            scales=None if self.scales is None else self.scales[:, rows],
            order=None if self.order is None else self.order[index : index + 1],
            bias=None if self.bias is None else self.bias[rows],
            matrices=1,
        )


class Choices(NamedTuple):
    """Which of several matrices each row of a product's result is to come from."""

    counts: Tensor  # int32 [matrices]
    rows: Tensor  # int32 [matrices, all rows]: each matrix's own come first, and the rest is unset

    def of(self, first: int, count: int) -> "Choices":
        """Those of some of the matrices."""
        return Choices(self.counts[first : first + count], self.rows[first : first + count])


def pack_nibbles(pairs: Tensor) -> Tensor:
    """From bytes [rows, columns / 2], whose low nibble comes first, to int32 words.

    Word w of a tile has its columns 32j + 2w and 32j + 2w + 1 at the bits 16 + 4j and 4j. So one
    shift and one mask give two neighbours as 16-bit halves, which is how a tensor core takes them.
    """
    pairs = functional.pad(pairs, (0, -pairs.shape[1] % (TILE // 2)))
    a, b, c, d = pairs.reshape(len(pairs), -1, 4, 16).unbind(2)
    odd_columns = a >> 4 | b & 0xF0, c >> 4 | d & 0xF0
    even_columns = a & 15 | b << 4, c & 15 | d << 4
    return torch.stack([*odd_columns, *even_columns], -1).flatten(1).view(torch.int32)


def stack(weights: Sequence[PackedWeight]) -> PackedWeight:
    """Single matrices of one variant, one below the other."""
    tensors: dict[str, Any] = {
        name: torch.cat([getattr(weight, name) for weight in weights], dimension)
        for name, dimension in TENSOR_FIELDS.items()
        if getattr(weights[0], name) is not None
    }
    return weights[0]._replace(matrices=len(weights), **tensors)


def unpacked_pieces(weight: PackedWeight, dtype: torch.dtype) -> Iterator[Tensor]:
    """[some rows, columns] at a time."""
    if weight.scales is None:
        yield weight.codes
        return
    step = max(1, _PIECE // weight.columns)
    groups = torch.arange(weight.columns, device=weight.codes.device) // weight.group
    pieces = torch.split(weight.codes, step), torch.split(weight.scales, step, 1)
    for codes, scales in zip(*pieces, strict=True):
        levels = _levels(codes, weight.kind)[:, : weight.columns]
        records = scales.float().transpose(0, 1)[:, groups]
        scale, second = records[..., 0], records[..., -1]
        if weight.kind in ("fp4", "fp8"):
            yield (levels * scale).to(dtype)
        elif weight.center:
            yield ((levels - weight.center) * scale + second).to(dtype)
        else:
            yield ((levels - second) * scale).to(dtype)


def multiply(x: Tensor, weight: PackedWeight, out: Tensor) -> None:
    """From [rows, inputs] into [rows, outputs]. Both may have gaps between their rows."""
    if weight.order is not None:
        x = x.index_select(1, weight.order[0])
    products = torch.cat([x @ piece.T for piece in unpacked_pieces(weight, x.dtype)], 1)
    out.copy_(products if weight.bias is None else products + weight.bias)


def multiply_chosen(
    x: Tensor, weight: PackedWeight, out: Tensor, choices: Choices, adds: bool = False
) -> None:
    """Set each row of `out` that chose a matrix to its product, or with `adds` add that to it.

    If `out` has k times the rows of `x`, each k of them in turn read one row of `x`.
    """
    for index, count in enumerate(choices.counts.tolist()):
        if count:
            rows = choices.rows[index, :count].long()
            products = x.new_empty(count, weight.outputs)
            multiply(x[rows // (len(out) // len(x))], weight.matrix(index), products)
            out[rows] = out[rows] + products if adds else products


def sort_choices(chosen: Tensor, count: int) -> Choices:
    """`chosen` is int32 [rows]: each one's matrix, of `count`, or -1 for none."""
    is_own = chosen == torch.arange(count, device=chosen.device)[:, None]
    rows = is_own.int().argsort(dim=1, descending=True, stable=True)
    return Choices(is_own.sum(1).int(), rows.int())


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 codes, and a float32 scale for each row, as [rows, 1]."""
    wide = x.float()
    scales = (wide.abs().amax(1, keepdim=True) / FLOAT8_MAX).clamp(min=1e-30)
    return (wide / scales).to(torch.float8_e4m3fn), scales


def _levels(codes: Tensor, kind: Kind) -> Tensor:
    if kind == "int8":
        return codes.float()
    if kind == "fp8":  # through float16's bits, since not every device converts FP8
        bits = codes.view(torch.int8).to(torch.int16) << 7 & ~0x4000
        return bits.view(torch.float16).float() * 2**8
    shifts = torch.arange(0, 16, 4, dtype=torch.int32, device=codes.device)
    halves = codes.view(len(codes), -1, 1, 16) >> shifts[:, None]
    nibbles = torch.stack([halves >> 16, halves], -1).flatten(1) & 15
    if kind == "int4":
        return nibbles.float()
    magnitudes = torch.tensor(_FP4_LEVELS, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[nibbles]
