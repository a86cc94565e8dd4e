"""Quantizing a decoder block by block, each on the outputs of the quantized blocks before it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from serve_app.errors import SetupError
from serve_app.quantizing.solver import LayerSolver
from serve_app.runners.hf.shapes import linear_shape

BlockArguments = tuple[
    tuple[Any, ...], dict[str, Any]
]  # a block's arguments, but for the hidden states


def find_blocks(model: Any) -> dict[str, nn.Module]:
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return {f"{name}.{index}": block for index, block in enumerate(module)}
    raise SetupError("its decoder blocks cannot be found")


@torch.no_grad()
def quantize_blocks(
    model: Any, passages: Sequence[Sequence[int]], bits: int, group_size: int
) -> Iterator[dict[str, dict[str, torch.Tensor]]]:
    """For each block, the packed tensors of its linear layers, by the layers' names."""
    blocks = find_blocks(model)
    hidden, calls = _record_calls(model, list(blocks.values()), passages)
    for prefix, block in blocks.items():
        layers = {
            name: module
            for name, module in block.named_modules(prefix=prefix)
            if (shape := linear_shape(module)) and not any(size % 32 for size in shape)
        }
        solvers = {name: LayerSolver(layer, bits, group_size) for name, layer in layers.items()}
        with ExitStack() as hooks:
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_hook(solvers[name].observe))
            _run(block, hidden, calls[block])
        packed = {name: solver.solve() for name, solver in solvers.items()}
        hidden = _run(block, hidden, calls[block])
        yield packed


def _run(
    block: nn.Module, hidden: list[torch.Tensor], calls: list[BlockArguments]
) -> list[torch.Tensor]:
    outputs = (block(x, *args, **kwargs) for x, (args, kwargs) in zip(hidden, calls, strict=True))
    return [out[0] if isinstance(out, tuple) else out for out in outputs]


def _record_calls(
    model: Any, blocks: list[nn.Module], passages: Sequence[Sequence[int]]
) -> tuple[list[torch.Tensor], dict[nn.Module, list[BlockArguments]]]:
    hidden: list[torch.Tensor] = []
    calls: dict[nn.Module, list[BlockArguments]] = {block: [] for block in blocks}

    def record(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if block is blocks[0]:
            hidden.append(args[0])
        calls[block].append((args[1:], kwargs))

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(record, with_kwargs=True))
        for tokens in passages:
            model.base_model(input_ids=torch.tensor([tokens]), use_cache=False)
    return hidden, calls
