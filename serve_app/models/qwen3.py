"""Qwen3, without experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from serve_app.models.ops import Attention
from serve_app.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    """Qwen2 with a norm on each query head and each key head."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {**Qwen2.DEFAULTS, "head_dim": 128}

    def make_attention(self, layer: int) -> Attention:
        at = f"model.layers.{layer}.self_attn"
        query_norm = self.make_norm(f"{at}.q_norm", self.shape.head_dim)
        key_norm = self.make_norm(f"{at}.k_norm", self.shape.head_dim)
        return replace(super().make_attention(layer), head_norms=(query_norm, key_norm))
