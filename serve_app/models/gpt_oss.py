"""gpt-oss."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from serve_app.errors import UnsupportedError
from serve_app.models.mistral import Mistral
from serve_app.models.mlp import Mixture
from serve_app.models.ops import Activation, Attention, Experts

_ALPHA = 1.702  # the slope of the gate's sigmoid


class GptOss(Mistral):
    """Experts with a clamped activation, attention sinks, and a window in every other layer."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Mistral.DEFAULTS,
        "head_dim": 64,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "rope_theta": 150_000.0,
        "sliding_window": 128,
        "swiglu_alpha": _ALPHA,
        "swiglu_limit": 7.0,
    }

    def read_activation(self) -> Activation:
        if self.config["swiglu_alpha"] != _ALPHA:
            raise UnsupportedError(f"it has no activation with a swiglu_alpha other than {_ALPHA}")
        return Activation.CLAMPED_SWIGLU

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def make_attention(self, layer: int) -> Attention:
        return replace(super().make_attention(layer), sinks=f"model.layers.{layer}.self_attn.sinks")

    def make_mlp(self, layer: int) -> Mixture:
        at = f"model.layers.{layer}.mlp"
        experts = Experts(
            f"{at}.experts",
            count=self.config["num_local_experts"],
            top_k=self.config["num_experts_per_tok"],
            width=self.hidden_size,
            inner=self.config["intermediate_size"],
            activation=self.activation,
            limit=float(self.config["swiglu_limit"]),
            interleaved=True,
        )
        return Mixture.routed_by(f"{at}.router", experts)
