"""The frequencies of rotary position embeddings, with the scalings that stretch a context."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import UnsupportedError
from serve_app.models.ops import Rotary


def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """config.json with RoPE's own settings on top, wherever its version has them."""
    rest = dict(config)
    scaling = rest.pop("rope_scaling", None)
    parameters = rest.pop("rope_parameters", None)
    rope = {**rest, **(scaling or parameters or {})}
    return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def read_rotary(config: Mapping[str, Any], head_dim: int) -> Rotary:
    rope = rope_settings(config)
    kind = rope["rope_type"]
    turned = rope.get("partial_rotary_factor", 1)
    if turned != 1 and kind != "proportional":
        kind = f"partial {kind}"
    base = rope["rope_theta"]
    pairs = np.arange(head_dim // 2)
    frequencies = np.reciprocal(_periods(base, head_dim))
    trained = rope.get("original_max_position_embeddings") or rope["max_position_embeddings"]

    # Every scaling slows the slow pairs by `factor`. `kept` is how far each pair is spared.
    scale = 1.0
    if kind == "default":
        return Rotary(frequencies, scale)
    if kind == "proportional":  # the slow pairs do not turn at all
        frequencies[int(turned * head_dim // 2) :] = 0
        return Rotary((frequencies / rope.get("factor", 1)).astype(np.float32), scale)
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
        scale = rope.get("attention_factor") or _yarn_scale(rope)
    else:
        raise UnsupportedError(f"it has no {kind} rotary embedding")
    slowed = frequencies * (kept + (1 - kept) / rope["factor"])
    return Rotary(slowed.astype(np.float32), scale)


def read_long_rope(rope: Mapping[str, Any], width: int, trained: int) -> Rotary:
    """LongRoPE slows each pair by one factor in sequences up to `trained`, and another beyond."""
    periods = _periods(rope["rope_theta"], width)
    factors = [np.array(rope[key], np.float32) for key in ("short_factor", "long_factor")]
    if any(row.shape != periods.shape for row in factors):
        raise UnsupportedError(f"its LongRoPE needs {len(periods)} short and long factors")
    short, long = (1 / (row * periods) for row in factors)
    stretch = max(1, rope.get("factor") or rope["max_position_embeddings"] / trained)
    scale = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch, trained))
    return Rotary(short, scale, long, short_context=trained)


def _periods(base: float, width: int) -> NDArray[np.float32]:
    """The positions in which each pair turns by a radian."""
    # Rounded where transformers rounds: at position 8,000 a last bit is a visible angle.
    exponents = (2 * np.arange(width // 2) / width).astype(np.float32).astype(np.float64)
    return (base**exponents).astype(np.float32)


def _yarn_scale(rope: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(1, rope["factor"]))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
