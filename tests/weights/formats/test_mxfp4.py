import pytest

from serve_app.errors import SetupError
from serve_app.weights.formats import base
from tests.support.formats import Copy, check_logits, shared
from tests.support.models import engine_for

NAME = "gpt-oss-mxfp4"
EXPERTS = "model.layers.1.mlp.experts"


@pytest.mark.parametrize("runner", ["fused", "fused-gpu"])
def test_logits_match_transformers(runner, monkeypatch):
    monkeypatch.setattr(base, "_PIECE", 1)  # as a large module is read
    check_logits(shared(NAME), runner)


def test_experts_take_no_more_than_in_the_file():
    for layer in engine_for(shared(NAME)).runner.backend.weights.experts.values():
        for matrix in (matrix for expert in layer for matrix in expert):
            stored = matrix.weights.nbytes + matrix.groups.nbytes
            assert 8 * stored == 4.25 * matrix.rows * matrix.columns


@pytest.mark.parametrize("ending", ["blocks", "scales", "bias"])
def test_a_missing_tensor_is_named(ending, tmp_path):
    copy = Copy(NAME, tmp_path)
    del copy.tensors[f"{EXPERTS}.gate_up_proj_{ending}"]
    with pytest.raises(SetupError, match=f"lack {EXPERTS}.gate_up_proj"):
        engine_for(copy.save())


def test_a_nan_is_refused(tmp_path):
    copy = Copy(NAME, tmp_path)
    copy.tensors[f"{EXPERTS}.down_proj_scales"] = copy.tensors[f"{EXPERTS}.down_proj_scales"] | 255
    with pytest.raises(SetupError, match="scales is a NaN"):
        engine_for(copy.save())
