"""The frequencies of rotary position embeddings, with the scalings that stretch a context."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from serve_app.errors import UnsupportedError
from serve_app.models.ops import Rotary


def read_rotary(config: Mapping[str, Any], head_dim: int) -> Rotary:
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if rope.get("partial_rotary_factor", 1) != 1 or rope.get("mscale"):
        kind = f"partial or modified {kind}"
    base = rope["rope_theta"]
    pairs = np.arange(head_dim // 2)
    # Rounded where transformers rounds: at position 8,000 a last bit is a visible angle.
    exponents = (2 * pairs / head_dim).astype(np.float32).astype(np.float64)
    frequencies = 1 / (base**exponents).astype(np.float32)
    trained = rope.get("original_max_position_embeddings") or rope["max_position_embeddings"]

    # Every scaling slows the slow pairs by `factor`. `kept` is how far each pair is spared.
    scale = 1.0
    if kind == "default":
        return Rotary(frequencies, scale)
    if kind == "linear":
        kept = np.zeros(len(pairs))
    elif kind == "llama3":
        turns = trained * frequencies / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    elif kind == "yarn":
        fast, slow = (
            head_dim / 2 * math.log(trained / (2 * math.pi * turns), base)
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        if rope.get("truncate", True):
            fast, slow = math.floor(fast), math.ceil(slow)
        kept = np.interp(pairs, [max(fast, 0), min(slow, head_dim - 1)], [1, 0])
        scale = rope.get("attention_factor") or 1 + 0.1 * math.log(max(1, rope["factor"]))
    else:
        raise UnsupportedError(f"it has no {kind} rotary embedding")
    slowed = frequencies * (kept + (1 - kept) / rope["factor"])
    return Rotary(slowed.astype(np.float32), scale)
