"""All LoRA adapters of one linear op, so that a step costs the same however many there are."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from serve_app.arithmetic import ceil_div
from serve_app.backends.torch.linear import GroupedLinear
from serve_app.kernels.packed import Choices, PackedWeight
from serve_app.weights.lora import LowRank

_RANK_STEP = 16  # the least depth of a tensor core's product


class Adapters(nn.Module):
    """Each is padded with zeros to the highest rank. None is an adapter that lacks this op."""

    def __init__(self, pairs: Sequence[LowRank | None], dtype: torch.dtype) -> None:
        super().__init__()
        present = [pair for pair in pairs if pair]
        inputs = present[0].down.shape[1]
        outputs = len(present[0].up)
        rank = _RANK_STEP * ceil_div(max(len(pair.down) for pair in present), _RANK_STEP)
        downs = torch.zeros(len(pairs), rank, inputs, dtype=dtype)
        ups = torch.zeros(len(pairs), outputs, rank, dtype=dtype)
        for pair, down, up in zip(pairs, downs, ups, strict=True):
            if pair:
                down[: len(pair.down)] = torch.tensor(pair.down)
                up[:, : len(pair.down)] = torch.tensor(pair.up)
        self.down = GroupedLinear([PackedWeight("floats", down, inputs) for down in downs])
        self.up = GroupedLinear([PackedWeight("floats", up, rank) for up in ups])

    def forward(self, x: Tensor, out: Tensor, choices: Choices) -> None:
        """Add to each row of `out` what its adapter makes of that row of `x`."""
        low = self.down(x, x.new_empty(len(x), self.down.out_features), choices)
        self.up(low, out, choices, adds=True)
