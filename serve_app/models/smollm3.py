"""SmolLM3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from serve_app.models.mistral import Mistral
from serve_app.models.ops import Attention


class SmolLM3(Mistral):
    """Llama with no position embedding in some layers (NoPE), which may then have a window."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Mistral.DEFAULTS,
        "no_rope_layer_interval": 4,
        "num_key_value_heads": 4,
        "rope_theta": 2_000_000.0,
        "sliding_window": None,
        "tie_word_embeddings": True,
    }

    def make_attention(self, layer: int) -> Attention:
        attention = super().make_attention(layer)
        return attention if self._has_rope(layer) else replace(attention, rotary=None)

    def slides_by_default(self, layer: int) -> bool:
        return bool(self.config.get("use_sliding_window")) and not self._has_rope(layer)

    def _has_rope(self, layer: int) -> bool:
        if flags := self.config.get("no_rope_layers"):
            return bool(flags[layer])  # despite the key's name, 1 means RoPE
        return bool((layer + 1) % self.config["no_rope_layer_interval"])
