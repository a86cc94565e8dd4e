"""Qwen2 and Qwen2.5."""

from serve_app.models.mistral import Mistral


class Qwen2(Mistral):
    """Mistral with biases on queries, keys and values, and a window only in its later layers."""

    def slides_by_default(self, layer: int) -> bool:
        is_late = layer >= self.config.get("max_window_layers", 28)
        return bool(self.config.get("use_sliding_window") and is_late)
