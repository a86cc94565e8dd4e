"""Reading LoRA adapters in PEFT's format."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import SetupError
from serve_app.weights.files import read_json
from serve_app.weights.tensors import Tensors

_MATRIX = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight")
_VARIANTS = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on bare parameters",
    "use_qalora": "QA-LoRA",
}
# With any other, such as PiSSA, an adapter belongs to base weights that PEFT has changed for it.
_PLAIN_INITIALIZATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_ADVICE = "merge it into the model with PEFT, and serve the result"


class LowRank(NamedTuple):
    """One module's pair of LoRA matrices. Its output gains `x @ down.T @ up.T`."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank], scaled


Adapter = dict[str, LowRank]  # by module name


def adapter_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / "adapter_config.json")
    kinds = [kind for key, kind in _VARIANTS.items() if settings.get(key)]
    if settings.get("peft_type", "LORA") != "LORA":
        kinds.append(settings["peft_type"])
    initialization = str(settings.get("init_lora_weights")).lower()
    if initialization not in _PLAIN_INITIALIZATIONS:
        kinds.append(f"initialized by {initialization!r}")
    if kinds:
        raise SetupError(f"the adapter in {folder} is {kinds[0]}, not plain LoRA; {_ADVICE}")
    return settings


def read_adapter(folder: Path) -> Adapter:
    settings = adapter_settings(folder)
    tensors = Tensors(folder, "adapter_model")
    adapter: Adapter = {}
    for name in tensors:
        match = _MATRIX.fullmatch(name)
        if not match or match[1].endswith("lm_head"):
            raise SetupError(f"the adapter in {folder} also changes {name}; {_ADVICE}")
        if name.endswith("lora_A.weight"):
            down = tensors.read(name).astype(np.float32)
            up = tensors.read(name.replace(".lora_A.", ".lora_B.")).astype(np.float32)
            adapter[match[1]] = LowRank(
                down, up * np.float32(_scale(settings, match[1], len(down)))
            )
    return adapter


def check_fit(name: str, pair: LowRank, shape: tuple[int, int] | None) -> None:
    """`shape` is the (outputs, inputs) of the model's module, or None if it has no such module."""
    if (len(pair.up), pair.down.shape[1]) != shape or pair.up.shape[1] != len(pair.down):
        raise SetupError(f"an adapter's {name} does not fit this model; was it made for another?")


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha: float = next(alphas, settings.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
