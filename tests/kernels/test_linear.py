import os
import platform
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from ml_dtypes import bfloat16

from serve_app.kernels.cpu import amx, isa
from serve_app.kernels.cpu.lazy_tiles import tile_code
from serve_app.kernels.cpu.linear import linear
from serve_app.kernels.cpu.matrix import BITS, FLOAT_TYPES, Matrix, NumberType
from serve_app.kernels.cpu.memory import Arena
from serve_app.kernels.cpu.number_types import ENCODINGS
from serve_app.kernels.cpu.team import Team

CODED = [number_type for number_type in ENCODINGS if number_type not in BITS]


@pytest.fixture(scope="module")
def team():
    """`on-arm` runs without the conftest, which needs torch."""
    return Team(2)


@pytest.fixture(params={False, amx.is_usable()})
def with_and_without_amx(request, monkeypatch):
    monkeypatch.setattr(amx, "is_usable", lambda: request.param)
    monkeypatch.setattr("serve_app.kernels.cpu.matrix.tile_code", cache(tile_code.__wrapped__))


def packed(values, number_type, team, group=32):
    matrix = Matrix(*values.shape, number_type, Arena(), group)
    matrix.fill(0, values, team)
    return matrix


def coded(rows, columns, number_type):
    """Random codes and scales, of a type that no float is rounded to."""
    rng = np.random.default_rng(0)
    bits, record = ENCODINGS[number_type]
    group = {"FLOAT8": 128, "INT5": 32, "MXFP4": 32}.get(number_type.name, 256)
    matrix = Matrix(rows, columns, number_type, Arena(), group)
    codes = rng.integers(0, 2**bits, (rows, columns), np.uint8)
    codes[codes & 0x7F == 0x7F] = 0  # FP8's NaN
    fields = {}
    for name in record.names:
        shape = rows, columns // group, *record[name].shape[:-1]
        is_float = record[name].base.kind == "f"
        lowest = -32 if record[name].base.kind == "i" else 0
        fields[name] = rng.normal(0, 0.1, shape) if is_float else rng.integers(lowest, 32, shape)
    if number_type == NumberType.MXFP4:
        fields["exponent"] = fields["exponent"] // 4 + 120
    matrix.fill_codes(0, codes, fields)
    return matrix


def multiply(matrix, x, team):
    x = np.pad(x, ((0, 0), (0, matrix.columns - x.shape[1])))
    out = np.empty((len(x), matrix.rows), np.float32)
    team.run(linear, np.array([matrix.descriptor()]), x, np.empty_like(x), out)
    return out


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize("number_type", FLOAT_TYPES)
def test_float_product_matches_numpy(number_type, team):
    weights, x, bias = random(70, 100).astype(FLOAT_TYPES[number_type]), random(29, 100), random(70)
    matrix = packed(weights, number_type, team)
    matrix.bias[:70] = bias
    assert error(multiply(matrix, x, team)[:, :70], x @ weights.astype(float).T + bias) < 1e-6


@pytest.mark.skipif(not isa.HOST.has_bfloat16, reason="this processor has no bfloat16 product")
@pytest.mark.usefixtures("with_and_without_amx")
def test_bfloat16_products_round_only_their_operands(team):
    weights, x, bias = random(70, 100), random(53, 100), random(70)
    matrix = packed(weights, NumberType.BFLOAT16_PAIRS, team)
    matrix.bias[:70] = bias
    rounded_x, rounded_weights = (a.astype(bfloat16).astype(float) for a in (x, weights))
    assert np.array_equal(matrix.read(np.arange(70))[:, :100], rounded_weights)
    assert error(multiply(matrix, x, team)[:, :70], rounded_x @ rounded_weights.T + bias) < 1e-6
    check_invariance(matrix, x)


@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize(
    ("number_type", "rounding"), [(NumberType.INT8, 0.007), (NumberType.INT4, 0.11)]
)
def test_quantized_product_matches_numpy(number_type, rounding, group, team):
    weights, x = random(70, 200), random(29, 200)
    matrix = packed(weights, number_type, team, group)
    stored = matrix.read(np.arange(70))[:, :200]
    assert error(stored, weights) < rounding
    assert error(multiply(matrix, x, team)[:, :70], x @ stored.T) < 0.012


@pytest.mark.parametrize("number_type", CODED)
def test_with_activations_that_need_no_rounding_coded_products_are_exact(number_type, team):
    matrix = coded(70, 512, number_type)
    x = np.random.default_rng(1).integers(-127, 128, (29, 512)).astype(np.float32)
    x[:, ::32] = 127
    x[0] = 127
    want = x.astype(float) @ matrix.read(np.arange(70)).T
    assert error(multiply(matrix, x, team)[:, :70], want) < 1e-6


@pytest.mark.parametrize("number_type", BITS)
def test_extreme_codes_and_activations_do_not_overflow(number_type, team):
    matrix = Matrix(32, 64, number_type, Arena())
    matrix.weights[0], matrix.groups["scale"] = 0xFFFFFFFF, 1  # the second tile's codes are 0
    matrix.groups["zero"][1] = 2 ** BITS[number_type] - 1
    # Every way for the first eight of a block to be on or off, and the same repeated.
    patterns = (np.arange(1, 256)[:, None] >> np.arange(8) & 1).astype(np.float32)
    x = np.concatenate([np.tile(patterns, 8), np.pad(patterns, ((0, 0), (0, 56)))])
    x = np.concatenate([x, -x])
    want = x.sum(1, keepdims=True) * np.repeat([1, -1], 16) * (2 ** BITS[number_type] - 1)
    np.testing.assert_allclose(multiply(matrix, x, team), want, rtol=0.02)


@pytest.mark.usefixtures("with_and_without_amx")
@pytest.mark.parametrize("number_type", [*FLOAT_TYPES, *BITS])
def test_a_row_does_not_depend_on_its_neighbours_or_on_threads(number_type, team):
    check_invariance(packed(random(96, 160), number_type, team), random(43, 160))


@pytest.mark.usefixtures("with_and_without_amx")
@pytest.mark.parametrize("number_type", CODED)
def test_nor_does_it_with_coded_weights(number_type):
    check_invariance(coded(96, 256, number_type), random(43, 256))


def check_invariance(matrix, x):
    together = multiply(matrix, x, Team(3))
    for count in (1, 2, 5, 13, 16, 19):
        assert np.array_equal(multiply(matrix, x[-count:], Team(1)), together[-count:])


@pytest.mark.parametrize("number_type", BITS)
@pytest.mark.parametrize("value", [0, 1e-4, -3, 500])
def test_constant_weights_survive_rounding(number_type, value, team):
    matrix = packed(np.full((32, 32), value, np.float32), number_type, team)
    np.testing.assert_allclose(matrix.read(np.arange(32)), value, rtol=0.02)


LESSER = {
    "portable": ("generic", ""),
    "avx2": ("haswell", "+avx2,+fma,+f16c"),
    "avx512": ("skylake-avx512", "+avx2,+fma,+f16c,+avx512f,+avx512bw"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LESSER)
def test_lesser_instruction_set(name, request):
    order = ["portable", "avx2", "avx-vnni", "avx512", "avx512-vnni", "avx512-bf16", "amx"]
    if platform.machine() != "x86_64" or order.index(name) >= order.index(isa.HOST.name):
        pytest.skip(f"{name} is not below this processor's {isa.HOST.name}")
    cpu, features = LESSER[name]
    script = f"""
import pytest
from serve_app.kernels.cpu.isa import HOST
assert HOST.name == {name!r}, HOST
raise SystemExit(pytest.main([{str(request.path)!r}, "-q", "-k", "not lesser"]))
"""
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert result.returncode == 0, result.stdout.decode() + result.stderr.decode()
