import pytest

from serve_app.errors import SetupError
from serve_app.weights.formats import base
from tests.support.formats import BOUNDS, Copy, check_logits, shared
from tests.support.models import engine_for, spec_for

NAME = "awq-gemm-g128"


@pytest.mark.parametrize("runner", BOUNDS)
def test_logits_match_autoawqs(runner, monkeypatch):
    monkeypatch.setattr(base, "_PIECE", 1)  # as a large module is read
    check_logits(shared(NAME), runner)


@pytest.mark.parametrize("runner", ["fused", "fused-gpu"])
def test_so_do_those_of_a_mixture_of_experts(runner):
    check_logits(shared("qwen3-moe-awq"), runner)


def test_an_old_file_has_its_settings_apart_and_names_no_method(tmp_path):
    copy = Copy(NAME, tmp_path)
    del copy.config["quantization_config"]
    old = '{"zero_point": true, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}'
    (copy.folder / "quant_config.json").write_text(old)
    check_logits(copy.save(), "fused-gpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"version": "gemv"}, "AWQ in the layout gemv"),
        ({"version": "marlin"}, "AWQ in the layout marlin"),
        ({"backend": "llm-awq"}, "AWQ in the layout llm-awq"),
        ({"bits": 3}, "AWQ of 3 bits"),
        ({"zero_point": False}, "AWQ with no zero points"),
        ({"group_size": "many"}, "group_size is 'many', not a whole number"),
    ],
)
def test_other_kinds_are_refused_before_the_weights_are_read(settings, message, tmp_path):
    copy = Copy(NAME, tmp_path)
    copy.settings |= settings
    with pytest.raises(SetupError, match=message):
        spec_for(copy.save())


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"group_size": 64}, "scales in .* has shape"), ({"quant_method": "fp8"}, "lack .*weight")],
)
def test_settings_that_the_tensors_contradict(settings, message, tmp_path):
    copy = Copy(NAME, tmp_path)
    copy.settings |= settings
    with pytest.raises(SetupError, match=message):
        engine_for(copy.save())
