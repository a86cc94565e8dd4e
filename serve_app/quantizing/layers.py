"""Quantizing a decoder layer by layer, each on the outputs of the quantized layers before it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from serve_app.errors import SetupError
from serve_app.quantizing.solver import LinearSolver
from serve_app.runners.hf.shapes import linear_shape

# A layer's arguments, but for the hidden states.
LayerArguments = tuple[tuple[Any, ...], dict[str, Any]]


def decoder_layers(model: Any) -> dict[str, nn.Module]:
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return {f"{name}.{index}": layer for index, layer in enumerate(module)}
    raise SetupError("its decoder layers cannot be found")


@torch.no_grad()
def quantize_layers(
    model: Any, passages: Sequence[Sequence[int]], bits: int, group_size: int
) -> Iterator[dict[str, dict[str, torch.Tensor]]]:
    """For each layer, the packed tensors of its linear modules, by the modules' names."""
    layers = decoder_layers(model)
    hidden, calls = _record_calls(model, list(layers.values()), passages)
    for prefix, layer in layers.items():
        linears = {
            name: module
            for name, module in layer.named_modules(prefix=prefix)
            if (shape := linear_shape(module)) and not any(size % 32 for size in shape)
        }
        solvers = {name: LinearSolver(linear, bits, group_size) for name, linear in linears.items()}
        with ExitStack() as hooks:
            for name, linear in linears.items():
                hooks.enter_context(linear.register_forward_hook(solvers[name].observe))
            _run(layer, hidden, calls[layer])
        packed = {name: solver.solve() for name, solver in solvers.items()}
        hidden = _run(layer, hidden, calls[layer])
        yield packed


def _run(
    layer: nn.Module, hidden: list[torch.Tensor], calls: list[LayerArguments]
) -> list[torch.Tensor]:
    outputs = (layer(x, *args, **kwargs) for x, (args, kwargs) in zip(hidden, calls, strict=True))
    return [out[0] if isinstance(out, tuple) else out for out in outputs]


def _record_calls(
    model: Any, layers: list[nn.Module], passages: Sequence[Sequence[int]]
) -> tuple[list[torch.Tensor], dict[nn.Module, list[LayerArguments]]]:
    hidden: list[torch.Tensor] = []
    calls: dict[nn.Module, list[LayerArguments]] = {layer: [] for layer in layers}

    def record(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if layer is layers[0]:
            hidden.append(args[0])
        calls[layer].append((args[1:], kwargs))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        for tokens in passages:
            model.base_model(input_ids=torch.tensor([tokens]), use_cache=False)
    return hidden, calls
