"""Which format a checkpoint's quantized modules have."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from serve_app.errors import SetupError
from serve_app.weights.files import read_json
from serve_app.weights.formats.awq import Awq
from serve_app.weights.formats.base import QuantizationSettings, WeightFormat, unreadable
from serve_app.weights.formats.compressed_tensors import CompressedTensors
from serve_app.weights.formats.float8 import Float8
from serve_app.weights.formats.gptq import Gptq
from serve_app.weights.formats.mxfp4 import Mxfp4

FORMATS: dict[str, Callable[[QuantizationSettings], WeightFormat]] = {  # by `quant_method`
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Float8,
    "mxfp4": Mxfp4,
}


def read_settings(folder: Path, config: Mapping[str, Any]) -> QuantizationSettings:
    stated = (
        _section(config, "quantization_config")
        or _section(config, "compression_config")
        or _section(_section(config, "text_config"), "quantization_config")
    )
    # These two name no `quant_method`, so they would pass for floats or for GPTQ.
    nvidia = _section(read_json(folder / "hf_quant_config.json", required=False), "quantization")
    if nvidia.get("quant_algo"):
        raise unreadable(f"its weights are NVIDIA ModelOpt's {nvidia['quant_algo']}")
    mlx = config.get("quantization")
    if isinstance(mlx, dict) and "bits" in mlx and not stated.get("quant_method"):
        raise unreadable("its weights are quantized for MLX")
    names = ("quantize_config.json", "quant_config.json")
    own_files = [read_json(folder / name, required=False) for name in names]
    return QuantizationSettings([*own_files, stated])


def quantized_format(settings: QuantizationSettings) -> WeightFormat:
    """Needs no weights, so what cannot be read is refused before they are downloaded."""
    # Older GPTQ checkpoints name no method, or have no settings at all. Older AWQ ones have a key.
    method = str(settings.get("quant_method") or "gptq").lower()
    if method == "gptq" and settings.get("zero_point") is not None:
        method = "awq"
    if method == "gptq" and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        method = "bitsandbytes"
    if method not in FORMATS:
        raise unreadable(f"its weights are {method}")
    return FORMATS[method](settings)


def _section(settings: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise SetupError(f"its {key} must be a JSON object")
    return section
