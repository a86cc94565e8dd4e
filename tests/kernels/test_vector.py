import numba
import numpy as np

from serve_app.kernels.cpu import vector as v


@numba.njit
def _exp(x, out):
    for i in range(0, len(x), 16):
        v.store(out, i, v.exp(v.load(x, i)))


@numba.njit
def _narrow(x, out):
    for i in range(0, len(x), 16):
        v.store_float16(out, i, v.load(x, i))


def test_exp_matches_numpy():
    x = np.linspace(-59, 80, 1600, dtype=np.float32)
    x[:2] = -np.inf, -61
    out = np.empty_like(x)
    _exp(x, out)
    assert out[:2].tolist() == [0, 0]
    np.testing.assert_allclose(out[2:], np.exp(x[2:].astype(float)), rtol=3e-7)


def test_float16_rounds_as_numpy_does_and_saturates():
    rng = np.random.default_rng(0)
    x = (rng.choice([-1, 1], 4096) * 10 ** rng.uniform(-4, 4.8, 4096)).astype(np.float32)
    x[:6] = 0, 2049, 2051, 3e-7, 1e9, -np.inf
    out = np.empty(len(x), np.uint16)
    _narrow(x, out)
    assert np.array_equal(out.view(np.float16), x.clip(-65504, 65504).astype(np.float16))
