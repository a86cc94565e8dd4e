"""LoRA adapters as hooks on a transformers model, chosen row by row."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from serve_app.runners.hf.names import match_names
from serve_app.runners.hf.shapes import linear_shape
from serve_app.weights.lora import Adapter, check_fit


class Adapters:
    def __init__(
        self, model: nn.Module, adapters: Mapping[str, Adapter], like: torch.Tensor
    ) -> None:
        self.rows: dict[str, Any] = {}  # for the next forward pass: which rows each adapter has
        modules: dict[str, Any] = dict(model.named_modules())
        by_module: dict[str, dict[str, list[torch.Tensor]]] = {}
        for adapter_name, adapter in adapters.items():
            ours = {theirs: name for name, theirs in match_names(adapter, modules).items()}
            for name, pair in adapter.items():
                check_fit(name, pair, linear_shape(modules[ours[name]]) if name in ours else None)
                device = modules[ours[name]].weight.device
                matrices = [torch.from_numpy(matrix).to(device, like.dtype).T for matrix in pair]
                by_module.setdefault(ours[name], {})[adapter_name] = matrices
        for name, pairs in by_module.items():
            modules[name].register_forward_hook(partial(self._add, pairs))

    def _add(
        self, pairs: dict[str, list[torch.Tensor]], _: nn.Module, args: Any, out: torch.Tensor
    ) -> torch.Tensor:
        x, flat = args[0].flatten(0, -2), out.flatten(0, -2)
        for name, rows in self.rows.items():
            if name in pairs:
                if isinstance(rows, torch.Tensor):
                    rows = rows.to(x.device)
                flat[rows] += x[rows] @ pairs[name][0] @ pairs[name][1]
        return flat.view_as(out)
