"""Comparing the products' kernels with their references, for each variant of a model's weights."""

import torch
from torch import nn

from serve_app.backends.torch.checks import mismatch, noise, require_match, require_no
from serve_app.backends.torch.devices import Devices
from serve_app.backends.torch.linear import GroupedLinear, Multiply, QuantizedLinear
from serve_app.kernels import packed
from serve_app.kernels.packed import PackedWeight

_ROW_COUNTS = 3, 70, 260  # for a short tile, for tall ones, and for cuBLAS
_CHOICE_COUNTS = 2, 18  # a matrix, on average: for short tiles, and for tall ones
_CHOSEN_MATRICES = 3


@torch.inference_mode()
def use_product_kernels(model: nn.Module, devices: Devices) -> None:
    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    if not layers or not devices.has_triton:
        return
    with devices.fast_paths.checking("quantized_products"):
        from serve_app.kernels.cuda import float8, products

        _use(products.multiply, layers, rounds_inputs=False)
    if not (devices.has_float8 and devices.fast_paths.is_on("quantized_products")):
        return
    if float8_layers := [layer for layer in layers if float8.suits(layer.packed)]:
        with devices.fast_paths.checking("float8_products"):
            _use(float8.multiply, float8_layers, rounds_inputs=True)


@torch.inference_mode()
def use_grouped_kernels(name: str, model: nn.Module, devices: Devices, dtype: torch.dtype) -> None:
    """`name` is that of the fast path."""
    layers = [module for module in model.modules() if isinstance(module, GroupedLinear)]
    devices.fast_paths.pop(name, None)
    if not layers or not devices.has_triton:
        return
    with devices.fast_paths.checking(name):
        from serve_app.kernels.cuda import products

        weights = [stack.packed for layer in layers for stack in layer.stacks]
        for weight in {weight.variant: weight for weight in weights}.values():
            for rows_a_matrix in _CHOICE_COUNTS:
                _compare_chosen(weight, dtype, rows_a_matrix * weight.matrices)
        for layer in layers:
            layer.kernels = products


def _use(multiply: Multiply, layers: list[QuantizedLinear], rounds_inputs: bool) -> None:
    for layer in {layer.packed.variant: layer for layer in layers}.values():
        weight = layer.packed
        for rows in _ROW_COUNTS:
            x = noise(rows, weight.inputs, dtype=layer.dtype, device=weight.codes.device)
            got, want = (x.new_empty(rows, weight.outputs) for _ in range(2))
            multiply(x, weight, got)
            packed.multiply(x, weight, want)
            require_no([mismatch(got, want, torch.float8_e4m3fn if rounds_inputs else None)])
    for layer in layers:
        layer.multiply = multiply


def _compare_chosen(weight: PackedWeight, dtype: torch.dtype, rows: int) -> None:
    from serve_app.kernels.cuda import products

    device = weight.codes.device
    # The last matrices, whose addresses are the furthest; and -1 for none.
    options = [-1, *range(weight.matrices)[-_CHOSEN_MATRICES:]]
    picks = [options[row % len(options)] for row in range(rows)]
    chosen = torch.tensor(picks, dtype=torch.int32, device=device)
    x = noise(rows // 2, weight.inputs, dtype=dtype, device=device)  # each chooses twice
    results = []
    for kernels in (products, packed):
        out = x.new_zeros(rows, weight.outputs)
        kernels.multiply_chosen(x, weight, out, kernels.sort_choices(chosen, weight.matrices))
        results.append(out)
    require_match(*results)
