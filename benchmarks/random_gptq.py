"""4-bit act-order checkpoints of real shapes, with random weights. Writing one needs no torch."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from serve_app.models.graph import Graph
from serve_app.models.ops import Embedding, Experts, Linear
from serve_app.models.registry import family_for

_GROUP = 128
_CONTEXT = {"max_position_embeddings": 2048}
LLAMA_8B = _CONTEXT | {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
}  # fmt: skip
GEMMA_3_4B = _CONTEXT | {
    "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240,
    "vocab_size": 262208, "num_hidden_layers": 34, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 1024,
}  # fmt: skip
PHI_3_MINI = _CONTEXT | {
    "model_type": "phi3", "hidden_size": 3072, "intermediate_size": 8192, "vocab_size": 32064,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
}  # fmt: skip
WIZARDCODER_15B = {
    "model_type": "gpt_bigcode", "n_embd": 6144, "n_head": 48, "n_layer": 40,
    "vocab_size": 49153, "n_positions": 2048,
}  # fmt: skip
QWEN3_30B_A3B = _CONTEXT | {
    "model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144,
    "vocab_size": 151936, "num_hidden_layers": 48, "num_attention_heads": 32,
    "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
    "moe_intermediate_size": 768, "norm_topk_prob": True,
}  # fmt: skip


def write_random_gptq(folder: Path, config: dict[str, Any]) -> None:
    """Modules of one shape have the same weights, so this takes little memory."""
    graph = Graph(family_for(config))
    tensors: dict[str, NDArray[Any]] = {}
    for table in graph.ops(Embedding):
        tensors[f"{table.name}.weight"] = _floats(table.rows, table.width)
    if graph.head and not graph.head.tied:
        tensors[f"{graph.head.name}.weight"] = _floats(graph.embedding.rows, graph.embedding.width)
    for norm in graph.norms:
        tensors[f"{norm.name}.weight"] = np.full(norm.width, 1 - norm.offset, np.float16)
        if norm.centered:
            tensors[f"{norm.name}.bias"] = np.zeros(norm.width, np.float16)
    floats = {name for op in graph.ops(Linear) if op.keeps_floats for name in op.modules}
    for name, shape in (graph.module_shapes | _expert_shapes(graph)).items():
        parts = {"weight": _floats(*shape)} if name in floats else _quantized(*shape)
        tensors |= {f"{name}.{part}": values for part, values in parts.items()}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def _expert_shapes(graph: Graph) -> dict[str, tuple[int, int]]:
    shapes = {}
    for op in graph.ops(Experts):
        for index in range(op.count):
            shapes[f"{op.name}.{index}.gate_proj"] = op.inner, op.width
            shapes[f"{op.name}.{index}.up_proj"] = op.inner, op.width
            shapes[f"{op.name}.{index}.down_proj"] = op.width, op.inner
    return shapes


@cache
def _floats(rows: int, width: int) -> NDArray[np.float16]:
    some = np.random.default_rng(0).standard_normal((min(rows, 1024), width), np.float32) / 50
    return np.resize(some.astype(np.float16), (rows, width))


@cache
def _quantized(outputs: int, inputs: int) -> dict[str, NDArray[Any]]:
    rng = np.random.default_rng(inputs)  # modules that read one input share their order
    return {
        "g_idx": rng.permutation(inputs).astype(np.int32) // _GROUP,
        "qweight": rng.integers(-(2**31), 2**31, (inputs // 8, outputs), np.int32),
        "qzeros": np.full((inputs // _GROUP, outputs // 8), 0x77777777, np.int32),
        "scales": np.full((inputs // _GROUP, outputs), 0.002, np.float16),
    }
