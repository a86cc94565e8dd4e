"""Real config.json files: each gets the weights that transformers has, or is refused by name."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from serve_app.errors import UnsupportedError
from serve_app.models.graph import Graph
from serve_app.models.ops import Attention, Experts, GatedDelta
from serve_app.models.registry import family_for

CONFIGS = Path(__file__).parents[3] / "shared" / "models" / "configs"
OURS = [
    "Qwen--Qwen3-0.6B",
    "Qwen--Qwen3-30B-A3B",
    "Qwen--Qwen3.5-27B",
    "Qwen--Qwen3.5-35B-A3B",
    "gemma3-27b",
    "google--gemma-4-26B-A4B",
    "llama32-1b",
    "mistral7b",
    "mistralai--Mixtral-8x7B-v0.1",
    "openai--gpt-oss-20b",
    "qwen2",
]
REFUSED = {
    "meta-llama--Llama-4-Scout-17B-16E-Instruct": "llama4",
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "nemotron_h",
    "zai-org--GLM-5": "glm_moe_dsa",
}

pytestmark = pytest.mark.skipif(not CONFIGS.exists(), reason="needs real configs")


def read(name):
    return json.loads((CONFIGS / f"{name}.json").read_text())


def count_weights(graph):
    """Without biases, which a family does not declare."""
    tables = graph.embedding.rows * graph.embedding.width * (1 if graph.head.tied else 2)
    linears = sum(map(math.prod, graph.module_shapes.values()))
    experts = sum(3 * op.count * op.width * op.inner for op in graph.ops(Experts))
    sinks = sum(op.shape.heads for op in graph.ops(Attention) if op.sinks)
    scales = sum(op.count for op in graph.ops(Experts) if op.scales)
    norms = sum(norm.width for norm in graph.norms if norm.tensor)
    deltas = sum(op.taps * op.channels + op.value_heads for op in graph.ops(GatedDelta))
    return tables + linears + deltas + experts + sinks + scales + norms


@pytest.mark.parametrize("name", OURS)
def test_its_weights_windows_and_rope_are_those_of_transformers(name):
    graph = Graph(family_for(read(name)))
    config = transformers.AutoConfig.for_model(**read(name)).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    weights = [weight for key, weight in model.named_parameters() if not key.endswith("bias")]
    assert count_weights(graph) == sum(weight.numel() for weight in weights)

    rope = type(model.model.rotary_emb)(config)
    kinds = getattr(config, "layer_types", None)
    layers = [layer for layer in model.model.layers if hasattr(layer, "self_attn")]
    for op, layer in zip(graph.ops(Attention), layers, strict=True):
        window = getattr(layer.self_attn, "sliding_window", getattr(config, "sliding_window", None))
        assert op.window == (window or 2**30)
        assert op.scale == pytest.approx(layer.self_attn.scaling)
        prefix = "" if hasattr(rope, "inv_freq") else f"{kinds[op.layer]}_"
        want = getattr(rope, f"{prefix}inv_freq")
        np.testing.assert_allclose(op.rotary.frequencies, want, rtol=1e-6)
        assert op.rotary.scale == pytest.approx(getattr(rope, f"{prefix}attention_scaling"))


@pytest.mark.parametrize("name", REFUSED)
def test_the_others_are_left_to_transformers_by_name(name):
    with pytest.raises(UnsupportedError, match=f"not '{REFUSED[name]}'"):
        family_for(read(name))
