import pytest

from serve_app.plan import loaded_size
from tests.support.formats import shared
from tests.support.models import engine_for, spec_for

NAMES = [
    "awq-gemm-g128",
    "ct-fp8-dynamic",
    "ct-w4a16-g128-actorder",
    "ct-w4a16-g128-asym",
    "ct-w8a8-int8",
    "fp8-block-ragged",
    "gpt-oss-mxfp4",
    "qwen3-moe-awq",
    "qwen3-moe-ct-w4a16",
]


@pytest.mark.parametrize("name", NAMES)
def test_the_estimate_is_within_15_percent_of_what_is_loaded(name):
    held = engine_for(shared(name)).runner.backend.weights.nbytes
    assert loaded_size(spec_for(shared(name))) == pytest.approx(held, rel=0.15)
