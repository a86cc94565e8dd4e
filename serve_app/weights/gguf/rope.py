"""RoPE's scaling, from a GGUF file's keys and tensors, in the terms of config.json."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import SetupError
from serve_app.weights.gguf.metadata import Metadata

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}
_KNOWN_KEYS = {"type", "factor", "original_context_length", "finetuned", *_YARN_KEYS}
_LLAMA3_CONTEXT = 8192


def rope_scaling(
    keys: Metadata, factors: Mapping[str, NDArray[np.float32]], base: float, width: int
) -> dict[str, Any] | None:
    """`factors` are its `ROPE_TENSORS`, and `width` is the part of a head that turns."""
    for name, values in factors.items():
        if values.shape != (width // 2,) or not (np.isfinite(values) & (values > 0)).all():
            raise SetupError(f"its {name} is not {width // 2} positive numbers")
    scaling = keys.under("rope.scaling")
    divisors, long, short = (factors.get(name) for name in ROPE_TENSORS)
    if long is not None and short is not None:
        return _long_rope(scaling, long, short)
    if unknown := scaling.names - _KNOWN_KEYS | factors.keys() - {ROPE_TENSORS[0]}:
        raise _unknown_scaling(f"has {min(unknown)[:60]!r}")
    kind = scaling.get("type", str) or "linear"
    factor = scaling.get("factor", float) or keys.get("rope.scale_linear", float) or 1.0
    if kind not in ("none", "linear", "yarn") or factor < 0:
        raise _unknown_scaling(f"is {kind[:60]!r} by {factor}")
    if kind == "none" or factor == 1:
        return None if divisors is None else _llama3(divisors, base)
    if divisors is not None:
        raise _unknown_scaling(f"is {kind} on top of rope_freqs")
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    stated = {ours: scaling.get(theirs, float) for theirs, ours in _YARN_KEYS.items()}
    trained = scaling.get("original_context_length", int) or keys.size("context_length")
    yarn = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": trained}
    return yarn | {key: value for key, value in stated.items() if value}


def _long_rope(
    scaling: Metadata, long: NDArray[np.float32], short: NDArray[np.float32]
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "long_factor": long.tolist(),
        "short_factor": short.tolist(),
        "original_max_position_embeddings": scaling.size("original_context_length"),
        "attention_factor": scaling.get("attn_factor", float) or 1.0,
    }


def _llama3(divisors: NDArray[np.float32], base: float) -> dict[str, Any] | None:
    """The file has only the result of Llama 3's formula, so find the settings that give it."""
    factor = float(divisors.max())
    if factor == 1 == divisors.min():
        return None
    frequencies = base ** -(np.arange(len(divisors)) / len(divisors))
    turns = _LLAMA3_CONTEXT * frequencies / (2 * math.pi)
    ramps = [(1.0, 4.0)]  # Meta's own
    between = (divisors > 1) & (divisors < factor)
    if between.sum() > 1:
        kept = (factor / divisors[between].astype(float) - 1) / (factor - 1)
        slope = np.ptp(turns[between]) / max(np.ptp(kept), 1e-30)
        low = float(turns[between].min() - slope * kept.min())
        ramps.append((low, low + float(slope)))
    for low, high in ramps:
        kept = np.interp(turns, [low, high], [0, 1])
        if np.allclose(1 / (kept + (1 - kept) / factor), divisors, rtol=1e-4, atol=0):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": _LLAMA3_CONTEXT,
            }
    raise _unknown_scaling("is a rope_freqs that is not Llama 3's")


def _unknown_scaling(problem: str) -> SetupError:
    return SetupError(f"its RoPE scaling {problem}, which is not read; use the model's safetensors")
