"""Phi-3, Phi-3.5 and Phi-4, without experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from serve_app.models.mistral import Mistral
from serve_app.models.mlp import GatedMlp
from serve_app.models.ops import Attention, Linear, Rotary
from serve_app.models.rotary import read_long_rope, read_rotary, rope_settings


class Phi3(Mistral):
    """Mistral with its projections stored side by side, LongRoPE, and RoPE on part of a head."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Mistral.DEFAULTS,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }

    def make_rotary(self) -> Rotary:
        rope = rope_settings(self.config)
        width = int(self.shape.head_dim * rope.pop("partial_rotary_factor", 1))
        if rope["rope_type"] not in ("longrope", "su", "yarn"):  # the last two are its old names
            return read_rotary(rope, width)
        return read_long_rope(rope, width, self.config["original_max_position_embeddings"])

    def make_qkv(self, at: str, attention: Attention) -> Linear:
        return Linear({f"{at}.qkv_proj": sum(attention.qkv_widths)}, self.hidden_size)

    def make_mlp(self, layer: int) -> GatedMlp:
        at = f"model.layers.{layer}.mlp"
        inner = self.config["intermediate_size"]
        return GatedMlp(
            Linear({f"{at}.gate_up_proj": 2 * inner}, self.hidden_size),
            Linear({f"{at}.down_proj": self.hidden_size}, inner),
        )
