import pytest
import torch

from serve_app.errors import SetupError
from serve_app.weights.formats import base
from tests.support.formats import BOUNDS, Copy, check_logits, shared
from tests.support.models import engine_for, spec_for

UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize("runner", BOUNDS)
@pytest.mark.parametrize("name", ["fp8-block", "fp8-block-ragged"])
def test_logits_match_transformers(name, runner, monkeypatch):
    monkeypatch.setattr(base, "_PIECE", 1)  # as a large module is read
    check_logits(shared(name), runner)


def test_they_stay_a_byte_each():
    weights = engine_for(shared("fp8-block")).runner.backend.weights
    for [matrix] in weights.linears.values():
        assert matrix.weights.nbytes == matrix.rows * matrix.columns


def test_blocks_need_not_be_square(tmp_path):
    copy = Copy("fp8-block-ragged", tmp_path)
    copy.settings["weight_block_size"] = [64, 32]
    for module in copy.modules(".weight_scale_inv"):
        outputs, inputs = copy.tensors[f"{module}.weight"].shape
        scales = copy.tensors[f"{module}.weight_scale_inv"]
        finer = scales.repeat_interleave(2, 0).repeat_interleave(4, 1)
        copy.tensors[f"{module}.weight_scale_inv"] = finer[: outputs // 64, : inputs // 32]
    check_logits(copy.save(), "fused-gpu")


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv"])
def test_one_scale_for_a_module_and_static_activations(name, tmp_path):
    copy = Copy("fp8-block", tmp_path)
    copy.settings |= {"weight_block_size": None, "activation_scheme": "static"}
    floats = {}
    for module in copy.modules(".weight_scale_inv"):
        scale = copy.tensors.pop(f"{module}.weight_scale_inv").mean()
        copy.tensors[f"{module}.{name}"] = scale
        copy.tensors[f"{module}.input_scale"] = torch.tensor(0.01)
        floats[f"{module}.weight"] = copy.tensors[f"{module}.weight"].float() * scale
    copy.expect(floats)
    check_logits(copy.save(), "fused-gpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fmt": "e5m2"}, "FP8 of the kind e5m2"),
        ({"weight_block_size": [128, 24]}, r"FP8 blocks are \[128, 24\]"),
        ({"weight_block_size": 128}, "FP8 blocks are 128"),
    ],
)
def test_other_kinds_are_refused_before_the_weights_are_read(settings, message, tmp_path):
    copy = Copy("fp8-block", tmp_path)
    copy.settings |= settings
    with pytest.raises(SetupError, match=message):
        spec_for(copy.save())


@pytest.mark.parametrize("runner", BOUNDS)
def test_codes_without_their_scales_are_never_taken_for_floats(runner, tmp_path):
    copy = Copy("fp8-block", tmp_path)
    del copy.tensors[f"{UP}.weight_scale_inv"]
    with pytest.raises(SetupError, match=f"{UP}.* is stored as F8_E4M3"):
        engine_for(copy.save(), runner=runner)


def test_a_nan_is_refused(tmp_path):
    copy = Copy("fp8-block", tmp_path)
    copy.tensors[f"{UP}.weight"] = copy.tensors[f"{UP}.weight"].clone()
    copy.tensors[f"{UP}.weight"].view(torch.uint8)[3, 5] = 0xFF
    with pytest.raises(SetupError, match="holds a NaN"):
        engine_for(copy.save())
