"""Moving a model onto its GPUs. A layer is whole on one, and its inputs follow it there."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from serve_app.backends.torch.devices import Devices


def place_model(model: nn.Module, devices: Devices, split_gib: Sequence[float] | None) -> None:
    layers, rest = find_layers(model)
    sizes = [weight_bytes([layer]) for layer in layers]
    layer_devices = devices.place(sizes, weight_bytes(rest, False), split_gib)
    home = devices.all[0]
    for module in rest:
        module._apply(lambda tensor: tensor.to(home), recurse=False)  # type: ignore[no-untyped-call]
    for layer, device in zip(layers, layer_devices, strict=True):
        layer.to(device)
        if device != home:
            layer.register_forward_pre_hook(partial(_bring_inputs, device), with_kwargs=True)
    if any(device != home for device in layer_devices):
        layers[-1].register_forward_hook(lambda _layer, _args, output: _moved(output, home))


def find_layers(model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The model's heaviest list of layers, and every module outside those."""
    lists = [list(module) for module in model.modules() if isinstance(module, nn.ModuleList)]
    layers = max(lists, key=weight_bytes, default=[])
    inside = {module for layer in layers for module in layer.modules()}
    return layers, [module for module in model.modules() if module not in inside]


def weight_bytes(modules: Iterable[nn.Module], recurse: bool = True) -> int:
    """Tied weights count once."""
    tensors = (chain(m.parameters(recurse), m.buffers(recurse)) for m in modules)
    return sum({id(tensor): tensor.nbytes for tensor in chain(*tensors)}.values())


def _bring_inputs(device: torch.device, _layer: nn.Module, args: Any, kwargs: Any) -> Any:
    return _moved((args, kwargs), device)


def _moved(values: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)
