"""The products' Triton kernels and their references, against float64."""

import pytest
import torch

from serve_app.arithmetic import ceil_div
from serve_app.backends.torch.packing import rounded_to_float8
from serve_app.kernels import packed
from serve_app.kernels.packed import PackedWeight
from tests.gpu.hardware import BOUNDS, DEVICE, DTYPES, HALF, HAS_CUDA, HAS_FLOAT8, worst_row_error

products = pytest.importorskip("serve_app.kernels.cuda.products")
float8 = pytest.importorskip("serve_app.kernels.cuda.float8")

MATRICES = [(96, 70, 32, False), (352, 24, 128, True), (288, 8, 512, True), (640, 16, 64, False)]
if HAS_CUDA:
    MATRICES.append((14336, 4096, 128, True))


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    torch.manual_seed(0)
    if not HAS_CUDA:
        monkeypatch.setattr(packed, "_PIECE", 4096)
        monkeypatch.setattr(products, "_SCRATCH", 4096)


def random_weight(bits, columns, outputs, group, act_order, dtype):
    """Packed; and as a float64 matrix and bias."""
    codes = torch.randint(2**bits, (outputs, columns), device=DEVICE, dtype=torch.uint8)
    zeros = torch.randint(2**bits, (ceil_div(columns, group), outputs), device=DEVICE).to(dtype)
    scales = (torch.rand(zeros.shape, device=DEVICE) / 2**bits).to(dtype)
    groups = torch.arange(columns, device=DEVICE) // group
    matrix = (codes - zeros[groups].T.double()) * scales[groups].T
    order = torch.randperm(columns, device=DEVICE) if act_order else None
    bias = torch.randn(outputs, device=DEVICE).to(dtype)
    weight = PackedWeight(
        f"int{bits}",
        codes if bits == 8 else packed.pack_nibbles(codes[:, ::2] | codes[:, 1::2] << 4),
        columns,
        torch.stack([scales, zeros], -1),
        group,
        order=order.int()[None] if act_order else None,
        bias=bias,
    )
    return weight, matrix[:, order.argsort()] if act_order else matrix, bias.double()


@pytest.mark.parametrize(
    ("rows", "dtype"), [(2, DTYPES[0]), (1, HALF), (70, HALF), (products.MANY_ROWS + 1, HALF)]
)
@pytest.mark.parametrize(("columns", "outputs", "group", "act_order"), MATRICES)
@pytest.mark.parametrize("bits", [4, 8])
def test_a_product_fills_its_own_columns(bits, columns, outputs, group, act_order, rows, dtype):
    weight, matrix, bias = random_weight(bits, columns, outputs, group, act_order, dtype)
    x = torch.randn(rows, columns, device=DEVICE).to(dtype)
    for kernels in (packed, products):
        out = x.new_zeros(rows, outputs + 16)
        kernels.multiply(x, weight, out[:, 8:-8])
        kernels.multiply(x[:0], weight, out[:0, 8:-8])
        assert worst_row_error(out[:, 8:-8], x.double() @ matrix.T + bias) < BOUNDS[dtype]
        assert not out[:, :8].any()
        assert not out[:, -8:].any()


@pytest.mark.parametrize(("rows", "repeats", "adds"), [(3, 2, False), (90, 1, True)])
@pytest.mark.parametrize("kind", ["floats", "act-order"])
def test_each_row_takes_the_matrix_that_it_chose(kind, rows, repeats, adds):
    options = [random_weight(4, 544, 24, 32, True, HALF) for _ in range(4)]
    weights, matrices, biases = zip(*options, strict=True)
    if kind == "floats":
        weights = [PackedWeight("floats", m.to(HALF), 544, bias=b.to(HALF)) for _, m, b in options]
    x = torch.randn(rows, 544, device=DEVICE).to(HALF)
    before = torch.randn(rows * repeats, 24, device=DEVICE).to(HALF)
    chosen = [(3, -1, 0, 3, 1, 3)[row % 6] for row in range(rows * repeats)]  # none takes 2
    want = before.double()
    for row, choice in enumerate(chosen):
        if choice >= 0:
            product = matrices[choice] @ x[row // repeats].double() + biases[choice]
            want[row] = product + adds * want[row]
    for kernels in (packed, products):
        out = before.clone()
        choices = kernels.sort_choices(torch.tensor(chosen, dtype=torch.int32, device=DEVICE), 4)
        kernels.multiply_chosen(x, packed.stack(weights), out, choices, adds)
        assert worst_row_error(out, want) < BOUNDS[HALF]


def test_choices_are_sorted_beyond_one_block():
    chosen = torch.randint(-1, 3, (2500,), dtype=torch.int32, device=DEVICE)
    counts, rows = products.sort_choices(chosen, 3)
    for matrix in range(3):
        assert (
            rows[matrix, : counts[matrix]].tolist() == (chosen == matrix).nonzero()[:, 0].tolist()
        )


@pytest.mark.skipif(not HAS_FLOAT8, reason="needs FP8")
@pytest.mark.parametrize("rows", [1, 40])
def test_fp8_loses_only_its_rounding(rows):
    """Three bits of mantissa are off by 2.7 % on average: the weights', and the inputs' too."""
    sizes = 10.0 ** torch.linspace(-2, 0, 64, device=DEVICE)[:, None]
    matrix = torch.randn(64, 208, device=DEVICE) * sizes
    bias = (torch.randn(64, device=DEVICE) * sizes[:, 0]).to(HALF)
    x = (torch.randn(rows, 208, device=DEVICE) * sizes[:rows] * 30).to(HALF)
    weight = rounded_to_float8(matrix.to(HALF), bias)
    assert float8.suits(weight)
    out = x.new_empty(rows, 64)
    float8.multiply(x, weight, out)
    want = x.double() @ matrix.double().T + bias
    assert worst_row_error(out / sizes.T, want / sizes.T) < 0.07
