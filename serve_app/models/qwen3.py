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
        return replace(super().make_attention(layer), head_norms=self.make_head_norms(layer))
