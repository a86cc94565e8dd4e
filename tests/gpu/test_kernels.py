"""Each Triton kernel and its reference, against attention and products in float64."""

import pytest
import torch

from serve_app.arithmetic import ceil_div
from serve_app.kernels import reference
from tests.gpu.hardware import BOUNDS, DEVICE, DTYPES, HAS_CUDA, worst_row_error

cuda = pytest.importorskip("serve_app.kernels.cuda")

@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


MATRICES = [(96, 70, 32, False), (352, 24, 128, True), (288, 8, 512, True), (640, 16, 64, False)]
if HAS_CUDA:
    MATRICES.append((14336, 4096, 128, True))


@pytest.mark.parametrize(("rows", "dtype"), [(2, DTYPES[0]), (1, DTYPES[-1]), (70, DTYPES[-1])])
@pytest.mark.parametrize(("columns", "outputs", "group", "act_order"), MATRICES)
@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_product(bits, columns, outputs, group, act_order, rows, dtype, monkeypatch):
    if not HAS_CUDA:
        monkeypatch.setattr(reference, "_PIECE", 4096)
    codes = torch.randint(2**bits, (columns, outputs), device=DEVICE)
    groups = torch.arange(columns, device=DEVICE) // group
    zeros = torch.randint(2**bits, (ceil_div(columns, group), outputs), device=DEVICE)
    scales = (torch.rand(zeros.shape, device=DEVICE) / 2**bits).half()
    order = torch.randperm(columns, device=DEVICE) if act_order else None
    x, bias = (torch.randn(n, device=DEVICE).to(dtype) for n in ((rows, columns), outputs))
    matrix = (codes - zeros[groups]) * scales[groups].double()
    want = (x[:, order] if act_order else x).double() @ matrix + bias
    words = sum(codes[i :: 32 // bits] << i * bits for i in range(32 // bits)).int()
    weight = reference.PackedWeight(words, scales, zeros.byte(), order, bits, group)
    for kernels in (reference, cuda):
        assert worst_row_error(kernels.multiply(x, weight, bias), want) < BOUNDS[dtype]
        assert kernels.multiply(x[:0], weight, bias).shape == (0, outputs)
