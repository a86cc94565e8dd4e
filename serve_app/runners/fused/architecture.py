"""The shape of a Llama-like decoder, read from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import UnsupportedError
from serve_app.runners.cpu_cache import NO_WINDOW
from serve_app.runners.fused.rotary import rotary_frequencies

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    inner: int  # the MLP's width
    heads: int
    kv_heads: int
    head_dim: int
    windows: list[int]  # how far back each layer attends
    epsilon: float
    frequencies: NDArray[np.float32]
    rotary_scale: float
    normed_heads: bool
    tied_embeddings: bool

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Raises UnsupportedError for anything that the kernels would not compute exactly."""
        family = config.get("model_type")
        if family not in FAMILIES:
            raise UnsupportedError(f"it serves {', '.join(FAMILIES)}, not {family!r}")
        if config.get("hidden_act", "silu") != "silu":
            raise UnsupportedError(f"it has no {config['hidden_act']!r} activation")
        if config.get("auto_map"):
            raise UnsupportedError("the checkpoint has model code of its own")
        try:
            heads = config["num_attention_heads"]
            usual_head_dim = 128 if family == "qwen3" else config["hidden_size"] // heads
            head_dim = config.get("head_dim") or usual_head_dim
            frequencies, rotary_scale = rotary_frequencies(config, head_dim)
            return cls(
                vocabulary=config["vocab_size"],
                hidden=config["hidden_size"],
                inner=config["intermediate_size"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_dim=head_dim,
                windows=_windows(config),
                epsilon=float(config.get("rms_norm_eps", 1e-6)),
                frequencies=frequencies,
                rotary_scale=rotary_scale,
                normed_heads=family == "qwen3",
                tied_embeddings=config.get("tie_word_embeddings", False),
            )
        except KeyError as error:
            raise UnsupportedError(f"config.json lacks {error}") from None


def _windows(config: Mapping[str, Any]) -> list[int]:
    layers, window = config["num_hidden_layers"], config.get("sliding_window", 4096) or NO_WINDOW
    if config["model_type"] == "mistral":
        sliding = [True] * layers
    elif not config.get("use_sliding_window"):
        sliding = [False] * layers
    else:
        sliding = [layer >= config.get("max_window_layers", 28) for layer in range(layers)]
    if kinds := config.get("layer_types"):
        sliding = [kind == "sliding_attention" for kind in kinds]
    return [window if slides else NO_WINDOW for slides in sliding]
