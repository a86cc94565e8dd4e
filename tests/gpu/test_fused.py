"""Norms and activations, as Triton kernels and as references, against torch's own in float64."""

import pytest
import torch
from torch.nn import functional

from serve_app.backends.torch.kernels import Kernels, triton_kernels
from serve_app.kernels.reference import NormWeights
from tests.gpu.hardware import BOUNDS, DEVICE, DTYPES, worst_row_error

pytest.importorskip("triton")

ACTIVATIONS = {
    "SWIGLU": lambda gate, up: functional.silu(gate) * up,
    "GEGLU": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "CLAMPED_SWIGLU": lambda gate, up: (
        (up.clamp(-2, 2) + 1) * gate.clamp(max=2) * (1.702 * gate.clamp(max=2)).sigmoid()
    ),
    "GELU": lambda *halves: functional.gelu(torch.cat(halves, 1)),
    "GELU_TANH": lambda *halves: functional.gelu(torch.cat(halves, 1), approximate="tanh"),
}


def noise(dtype, *shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return (2 * torch.randn(shape, generator=generator) + 0.5).to(DEVICE, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [24, 2100])
@pytest.mark.parametrize("centered", [False, True])
def test_a_sum_and_its_norm(centered, width, dtype):
    x = noise(dtype, 5, width + 8)[:, 8:]  # rows with gaps between them
    residual = noise(dtype, 5, width)
    weight, bias = noise(dtype, 2, width)
    total = residual.double() + 0.3 * x
    want = functional.rms_norm(total, [width], weight.double(), 0.1)
    if centered:
        want = functional.layer_norm(total, [width], weight.double(), bias.double(), 0.1)
    norm = NormWeights(weight, bias if centered else None, 0.1)
    for kernels in (Kernels(), triton_kernels()):
        normed, summed = kernels.norm(x, residual, norm, 0.3)
        assert worst_row_error(summed, total) < BOUNDS[dtype]
        assert worst_row_error(normed, want) < BOUNDS[dtype]
        assert worst_row_error(kernels.norm(summed, None, norm)[0], want) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [48, 2200])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations(kind, width, dtype):
    x = noise(dtype, 3, width)
    want = ACTIVATIONS[kind](*x.double().chunk(2, 1))
    for kernels in (Kernels(), triton_kernels()):
        assert worst_row_error(kernels.activation(x, kind, 2.0), want) < BOUNDS[dtype]
