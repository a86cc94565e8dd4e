import copy as copying

import pytest
import torch

from serve_app.errors import SetupError
from serve_app.weights.formats import base
from tests.support.formats import BOUNDS, Copy, check_logits, shared
from tests.support.models import engine_for, spec_for

NAMES = [
    "ct-w4a16-g128",
    "ct-w4a16-g128-asym",
    "ct-w4a16-g128-actorder",
    "ct-w8a8-int8",
    "ct-fp8-dynamic",
]
UP = "model.layers.1.mlp.up_proj"


def scheme(copy):
    return copy.settings["config_groups"]["group_0"]


@pytest.mark.parametrize("runner", BOUNDS)
@pytest.mark.parametrize("name", NAMES)
def test_logits_match_the_tools_own(name, runner, monkeypatch):
    monkeypatch.setattr(base, "_PIECE", 1)  # as a large module is read
    check_logits(shared(name), runner)


@pytest.mark.parametrize("runner", ["fused", "fused-gpu"])
def test_so_do_those_of_a_mixture_of_experts(runner):
    check_logits(shared("qwen3-moe-ct-w4a16"), runner)


@pytest.mark.parametrize("target", [UP, r"re:.*1\.mlp\.up_"])
def test_a_module_may_have_a_scheme_of_its_own_such_as_w8a16(target, tmp_path):
    copy = Copy("ct-w8a8-int8", tmp_path)
    packed = copying.deepcopy(scheme(copy)) | {"targets": [target], "format": "pack-quantized"}
    copy.settings["config_groups"]["group_1"] = packed
    unsigned = (copy.tensors.pop(f"{UP}.weight").int() + 128).to(torch.uint8)
    copy.tensors[f"{UP}.weight_packed"] = unsigned.view(torch.int32)
    check_logits(copy.save(), "fused-gpu")


@pytest.mark.parametrize("name", ["ct-w8a8-int8", "ct-fp8-dynamic"])
def test_one_scale_for_a_module_and_static_activations(name, tmp_path):
    copy = Copy(name, tmp_path)
    scheme(copy)["weights"]["strategy"] = "tensor"
    scheme(copy)["input_activations"] |= {"strategy": "tensor", "dynamic": False}
    floats = {}
    for module in copy.modules(".weight_scale"):
        scale = copy.tensors[f"{module}.weight_scale"].max().reshape(1)
        copy.tensors[f"{module}.weight_scale"] = scale
        copy.tensors[f"{module}.input_scale"] = torch.tensor([0.01])
        floats[f"{module}.weight"] = copy.tensors[f"{module}.weight"].float() * scale.float()
    copy.expect(floats)
    check_logits(copy.save(), "fused-gpu")


def test_fp8_in_blocks(tmp_path):
    copy = Copy("fp8-block-ragged", tmp_path)
    weights = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
    copy.config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    copy.tensors = {name.removesuffix("_inv"): tensor for name, tensor in copy.tensors.items()}
    check_logits(copy.save(), "fused-gpu")


def test_zero_points_that_are_not_packed(tmp_path):
    copy = Copy("ct-w4a16-g128-asym", tmp_path)
    words = copy.tensors[f"{UP}.weight_zero_point"]
    nibbles = torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], 1).flatten(0, 1)
    copy.tensors[f"{UP}.weight_zero_point"] = (nibbles - 8).to(torch.int8)
    check_logits(copy.save(), "fused-gpu")


@pytest.mark.parametrize(
    ("place", "settings", "message"),
    [
        ("top", {"transform_config": {"config_groups": {"u": {}}}}, "with transforms"),
        ("top", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("top", {"config_groups": [1]}, "quantization_config makes no sense"),
        ("group", {"format": "nvfp4-pack-quantized"}, "format nvfp4-pack-quantized"),
        ("group", {"format": "marlin-24"}, "format marlin-24"),
        ("group", {"targets": ["re:("]}, "quantization_config makes no sense"),
        ("weights", {"num_bits": 3}, "of int3"),
        ("weights", {"strategy": "tensor_group"}, "a scale by tensor_group"),
        ("weights", {"group_size": None}, "quantization_config makes no sense"),
    ],
)
def test_other_kinds_are_refused_before_the_weights_are_read(place, settings, message, tmp_path):
    copy = Copy("ct-w4a16-g128", tmp_path)
    places = {"top": copy.settings, "group": scheme(copy), "weights": scheme(copy)["weights"]}
    places[place] |= settings
    with pytest.raises(SetupError, match=message):
        spec_for(copy.save())


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("ct-w4a16-g128", "weight_scale"),
        ("ct-w4a16-g128", "weight_packed"),
        ("ct-w4a16-g128-asym", "weight_zero_point"),
        ("ct-w4a16-g128-actorder", "weight_g_idx"),
    ],
)
def test_a_missing_tensor_is_named(name, tensor, tmp_path):
    copy = Copy(name, tmp_path)
    del copy.tensors[f"{UP}.{tensor}"]
    with pytest.raises(SetupError, match=f"lack {UP}.{tensor}"):
        engine_for(copy.save())


@pytest.mark.parametrize("runner", BOUNDS)
def test_codes_without_their_scales_are_never_taken_for_floats(runner, tmp_path):
    copy = Copy("ct-w8a8-int8", tmp_path)
    del copy.tensors[f"{UP}.weight_scale"]
    with pytest.raises(SetupError, match=f"{UP}.* is stored as I8"):
        engine_for(copy.save(), runner=runner)
