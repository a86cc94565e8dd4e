"""Granite 3, and those of Granite 4 that have neither Mamba layers nor experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from serve_app.errors import UnsupportedError
from serve_app.models.llama import Llama
from serve_app.models.mlp import GatedMlp
from serve_app.models.ops import Attention, Linear


class Granite(Llama):
    """Llama with a multiplier on the embedding, each residual branch, attention and the logits."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.embedding_scale = config.get("embedding_multiplier", 1.0)
        self.residual_scale = config.get("residual_multiplier", 1.0)
        self.logits_scale = 1 / config.get("logits_scaling", 1.0)

    def make_attention(self, layer: int) -> Attention:
        scale = self.config.get("attention_multiplier", 1.0)
        return replace(super().make_attention(layer), scale=scale)


class Granite4(Granite):
    """Granite with its gate and up projections stored as one module, and with RoPE optional."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if config["num_local_experts"]:
            raise UnsupportedError("it has no experts")
        if set(config.get("layer_types") or ["mamba"]) - {"attention", "full_attention"}:
            raise UnsupportedError("it has no Mamba layers")
        super().__init__(config)

    def make_attention(self, layer: int) -> Attention:
        attention = super().make_attention(layer)
        has_rope = self.config.get("position_embedding_type") == "rope"
        return attention if has_rope else replace(attention, rotary=None)

    def make_mlp(self, layer: int) -> GatedMlp:
        at = f"model.layers.{layer}"
        inner = self.config["shared_intermediate_size"]
        gate_up = {f"{at}.shared_mlp.input_linear": 2 * inner}
        down = {f"{at}.shared_mlp.output_linear": self.hidden_size}
        return GatedMlp(Linear(gate_up, self.hidden_size), Linear(down, inner))
