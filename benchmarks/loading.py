"""Peak memory while loading GPTQ, on random weights: `python -m benchmarks.loading`."""

import json
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.isolation import in_new_process
from serve_app.catalog import describe
from serve_app.config import ModelConfig
from serve_app.runners.loading import load_engine

HIDDEN, INNER, LAYERS, VOCABULARY, GROUP = 4096, 11008, 12, 32000, 128


def write_random_llama(folder: Path) -> None:
    """Twelve blocks of Llama-2-7B's shape, at 4 bits with act-order."""
    rng = np.random.default_rng(0)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY}
    rest = {"num_hidden_layers": LAYERS, "num_attention_heads": 32, "max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **rest}))
    table = (rng.standard_normal((VOCABULARY, HIDDEN), np.float32) / 50).astype(np.float16)
    ones = np.ones(HIDDEN, np.float16)
    tensors: dict[str, Any] = {"model.norm.weight": ones}
    tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"] = table
    shapes = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    shapes |= {f"mlp.{name}_proj": (HIDDEN, INNER) for name in ("gate", "up")}
    shapes["mlp.down_proj"] = (INNER, HIDDEN)
    groups = {size: rng.permutation(size).astype(np.int32) // GROUP for size in (HIDDEN, INNER)}
    for module, (inputs, outputs) in shapes.items():
        parts = {
            "qweight": rng.integers(-(2**31), 2**31, (inputs // 8, outputs), np.int32),
            "qzeros": np.full((inputs // GROUP, outputs // 8), 0x77777777, np.int32),
            "scales": np.full((inputs // GROUP, outputs), 0.002, np.float16),
            "g_idx": groups[inputs],
        }
        for layer in range(LAYERS):
            tensors |= {f"model.layers.{layer}.{module}.{k}": v for k, v in parts.items()}
            for norm in ("input_layernorm", "post_attention_layernorm"):
                tensors[f"model.layers.{layer}.{norm}.weight"] = ones
    save_file(tensors, folder / "model.safetensors")


def peak_and_served(folder: Path, runner: str) -> tuple[int, int]:
    loaded: Any = load_engine(describe(ModelConfig(source=str(folder), runner=runner))).runner
    if runner == "fused":
        served = loaded.weights.nbytes
    else:
        served = sum(m.matrix.nbytes for m in loaded.model.modules() if hasattr(m, "matrix"))
        served += sum(parameter.nbytes for parameter in loaded.model.parameters())
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, served


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        in_new_process(write_random_llama, Path(scratch))
        for runner in ("fused", "paged"):
            peak, served = in_new_process(peak_and_served, Path(scratch), runner)
            print(f"{runner}: peak {peak / 1e6:.0f} MB, weights as served {served / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
