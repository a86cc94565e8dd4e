"""Mistral."""

from dataclasses import replace

from serve_app.models.llama import Llama
from serve_app.models.ops import Attention


class Mistral(Llama):
    """Llama with a sliding window, in every layer unless `layer_types` says otherwise."""

    def make_attention(self, layer: int) -> Attention:
        attention = super().make_attention(layer)
        window = self.config.get("sliding_window", 4096)
        if layer_types := self.config.get("layer_types"):
            slides = layer_types[layer] == "sliding_attention"
        else:
            slides = self.slides_by_default(layer)
        return replace(attention, window=window) if window and slides else attention

    def slides_by_default(self, layer: int) -> bool:
        return True
