"""LoRA adapters as hooks on a transformers model, chosen row by row."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from serve_app.runners.hf.shapes import linear_shape
from serve_app.weights.lora import Adapter, check_fit
from serve_app.weights.names import match_names


class AdapterHooks:
    """Forward hooks that add each adapter's product to its own rows."""

    def __init__(self, model: nn.Module, adapters: Sequence[Adapter], dtype: torch.dtype) -> None:
        self.rows: Mapping[int, Any] = {}  # for the next forward pass: which rows each adapter has
        modules: dict[str, Any] = dict(model.named_modules())
        by_module: dict[str, dict[int, list[torch.Tensor]]] = {}
        for index, adapter in enumerate(adapters):
            ours = {theirs: name for name, theirs in match_names(adapter, modules).items()}
            for name, pair in adapter.items():
                check_fit(name, pair, linear_shape(modules[ours[name]]) if name in ours else None)
                device = modules[ours[name]].weight.device
                matrices = [torch.from_numpy(matrix).to(device, dtype).T for matrix in pair]
                by_module.setdefault(ours[name], {})[index] = matrices
        self._handles = [
            modules[name].register_forward_hook(partial(self._add, pairs))
            for name, pairs in by_module.items()
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _add(
        self, pairs: dict[int, list[torch.Tensor]], _: nn.Module, args: Any, out: torch.Tensor
    ) -> torch.Tensor:
        x = args[0].flatten(0, -2)
        flat = out.flatten(0, -2)
        for index, rows in self.rows.items():
            if index in pairs:
                if isinstance(rows, torch.Tensor):
                    rows = rows.to(x.device)
                flat[rows] += x[rows] @ pairs[index][0] @ pairs[index][1]
        return flat.view_as(out)
