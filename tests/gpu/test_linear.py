"""The weights of GGUF and FP8 on the Triton kernel and on its reference, against their oracles."""

import ml_dtypes
import numpy as np
import pytest
import torch

from serve_app.backends.torch.linear import QuantizedLinear
from serve_app.backends.torch.packing import from_matrix
from serve_app.kernels import packed
from serve_app.kernels.cpu.matrix import Matrix, NumberType
from serve_app.kernels.cpu.memory import Arena
from tests.gpu.hardware import BOUNDS, DEVICE, DTYPES, worst_row_error

products = pytest.importorskip("serve_app.kernels.cuda.products")


def check(matrix, weight, dtype):
    outputs, inputs = weight.shape
    layer = QuantizedLinear(from_matrix(matrix, [outputs], inputs, dtype), dtype).to(DEVICE)
    want = torch.tensor(weight, dtype=torch.float64)
    assert worst_row_error(layer.unpack(), want) < BOUNDS[dtype]
    torch.manual_seed(0)
    x = (torch.randn(3, inputs) + 1).to(dtype)  # a mean makes a K-quant's minimums count
    for layer.multiply in (packed.multiply, products.multiply):
        assert worst_row_error(layer(x.to(DEVICE)), x.double() @ want.T) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[-1]])
@pytest.mark.parametrize("name", ["Q5_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"])
def test_ggmls_types(name, dtype):
    gguf = pytest.importorskip("gguf")
    from serve_app.weights.gguf import blocks
    from tests.support.gguf_blocks import quantize

    kind = gguf.GGMLQuantizationType[name]
    stored = quantize(np.random.default_rng(0).normal(0, 0.1, (40, 256)).astype(np.float32), kind)
    number_type, group, _ = blocks.decoder_of(kind)
    matrix = Matrix(40, 256, NumberType[number_type], Arena(), group)
    matrix.fill_codes(0, *blocks.decode(stored, kind))
    check(matrix, gguf.dequantize(stored, kind), dtype)


@pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[-1]])
def test_every_fp8_code_in_rows_that_need_padding(dtype):
    codes = np.arange(256, dtype=np.uint8).repeat(100).reshape(256, 100)
    codes = codes[codes[:, 0] & 0x7F != 0x7F]
    codes[:, ::2] = codes[::-1, ::2] & 7  # subnormals
    scales = np.random.default_rng(0).uniform(0.05, 0.1, (254, 2)).astype(np.float32)
    matrix = Matrix(254, 100, NumberType.FLOAT8, Arena(), 64)
    matrix.fill_codes(0, codes, {"scale": scales})
    values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    check(matrix, values * scales.repeat(64, 1)[:, :100], dtype)
