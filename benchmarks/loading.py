"""Peak memory while loading GPTQ, on random weights: `python -m benchmarks.loading`."""

import json
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from benchmarks.isolation import in_new_process
from serve_app.assemble import load_engine
from serve_app.catalog import describe
from serve_app.config import ModelConfig

HIDDEN, HEADS, GROUP = 4096, 32, 128


class Shape(NamedTuple):
    intermediate_size: int
    num_hidden_layers: int
    num_key_value_heads: int
    vocab_size: int


PART_OF_LLAMA_7B, LLAMA_8B = Shape(11008, 12, 32, 32000), Shape(14336, 32, 8, 128256)


def write_random_llama(folder: Path, shape: Shape) -> None:
    """At 4 bits with act-order."""
    rng = np.random.default_rng(0)
    inner, layers, kv_heads, vocabulary = shape
    sizes = {"hidden_size": HIDDEN, **shape._asdict()}
    rest = {"num_attention_heads": HEADS, "max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **rest}))
    table = (rng.standard_normal((1024, HIDDEN), np.float32) / 50).astype(np.float16)
    table = np.resize(table, (vocabulary, HIDDEN))
    ones = np.ones(HIDDEN, np.float16)
    tensors: dict[str, Any] = {"model.norm.weight": ones}
    tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"] = table
    shapes = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"}
    shapes |= {f"self_attn.{name}_proj": (HIDDEN, HIDDEN // HEADS * kv_heads) for name in "kv"}
    shapes |= {f"mlp.{name}_proj": (HIDDEN, inner) for name in ("gate", "up")}
    shapes["mlp.down_proj"] = (inner, HIDDEN)
    groups = {size: rng.permutation(size).astype(np.int32) // GROUP for size in (HIDDEN, inner)}
    for module, (inputs, outputs) in shapes.items():
        parts = {
            "qweight": rng.integers(-(2**31), 2**31, (inputs // 8, outputs), np.int32),
            "qzeros": np.full((inputs // GROUP, outputs // 8), 0x77777777, np.int32),
            "scales": np.full((inputs // GROUP, outputs), 0.002, np.float16),
            "g_idx": groups[inputs],
        }
        for layer in range(layers):
            tensors |= {f"model.layers.{layer}.{module}.{k}": v for k, v in parts.items()}
            for norm in ("input_layernorm", "post_attention_layernorm"):
                tensors[f"model.layers.{layer}.{norm}.weight"] = ones
    save_file(tensors, folder / "model.safetensors")


def peak_and_served(folder: Path, runner: str) -> tuple[int, int]:
    loaded: Any = load_engine(describe(ModelConfig(source=str(folder), runner=runner))).runner
    if runner == "fused":
        served = loaded.backend.weights.nbytes
    else:
        served = sum(m.matrix.nbytes for m in loaded.model.modules() if hasattr(m, "matrix"))
        served += sum(parameter.nbytes for parameter in loaded.model.parameters())
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, served


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        in_new_process(write_random_llama, Path(scratch), PART_OF_LLAMA_7B)
        for runner in ("fused", "paged"):
            peak, served = in_new_process(peak_and_served, Path(scratch), runner)
            print(f"{runner}: peak {peak / 1e6:.0f} MB, weights as served {served / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
