"""Mistral, and the language model of Ministral 3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from serve_app.models.llama import Llama
from serve_app.models.ops import Attention, QueryGrowth


class Mistral(Llama):
    """Llama with a sliding window, in every layer unless `layer_types` says otherwise."""

    def make_attention(self, layer: int) -> Attention:
        attention = super().make_attention(layer)
        window = self.config.get("sliding_window", 4096)
        return replace(attention, window=window) if self.slides(layer) and window else attention

    def slides(self, layer: int) -> bool:
        if layer_types := self.config.get("layer_types"):
            return bool(layer_types[layer] == "sliding_attention")
        return self.slides_by_default(layer)

    def slides_by_default(self, layer: int) -> bool:
        return True


class Ministral3(Mistral):
    """Mistral with queries that grow beyond the context that it was first trained for."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Mistral.DEFAULTS,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }

    def make_attention(self, layer: int) -> Attention:
        rope = self.config.get("rope_scaling") or self.config["rope_parameters"]
        growth = QueryGrowth(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
        return replace(super().make_attention(layer), query_growth=growth)
