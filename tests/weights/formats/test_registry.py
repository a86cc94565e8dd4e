import json

import pytest

from serve_app.errors import SetupError
from serve_app.weights.formats.registry import quantized_format, read_settings


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "are bitsandbytes; use the"),
        ({"quantization_config": {"load_in_4bit": True}}, "are bitsandbytes; use the"),
        ({"quantization_config": {"quant_method": "fbgemm_fp8"}}, "are fbgemm_fp8; use the"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "for MLX; use the"),
        ({"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "are hqq; use the"),
        ({"quantization_config": "awq"}, "must be a JSON object"),
    ],
)
def test_other_methods_are_refused_by_name(config, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        quantized_format(read_settings(tmp_path, config))


def test_nvidia_names_its_format_only_in_a_file_of_its_own(tmp_path):
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    with pytest.raises(SetupError, match="NVIDIA ModelOpt's FP8; use the original weights"):
        read_settings(tmp_path, {})
