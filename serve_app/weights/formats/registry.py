"""Which format a checkpoint's quantized modules have."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from serve_app.weights.files import read_json
from serve_app.weights.formats.base import QuantizationSettings, WeightFormat, unreadable
from serve_app.weights.formats.gptq import Gptq

FORMATS: dict[str, Callable[[QuantizationSettings], WeightFormat]] = {  # by `quant_method`
    "gptq": Gptq,
}


def read_settings(folder: Path, config: Mapping[str, Any]) -> QuantizationSettings:
    sources = [
        read_json(folder / "quantize_config.json", required=False),
        read_json(folder / "quant_config.json", required=False),
        config.get("quantization_config") or {},
    ]
    return QuantizationSettings(sources)


def quantized_format(settings: QuantizationSettings) -> WeightFormat:
    """Needs no weights, so what cannot be read is refused before they are downloaded."""
    # Older GPTQ checkpoints name no method, or have no settings at all. Older AWQ ones have a key.
    method = str(settings.get("quant_method") or "gptq").lower()
    if method == "gptq" and settings.get("zero_point") is not None:
        method = "awq"
    if method not in FORMATS:
        raise unreadable(f"its weights are {method}")
    return FORMATS[method](settings)
