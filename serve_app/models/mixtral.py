"""Mixtral."""

from collections.abc import Mapping
from typing import Any, ClassVar

from serve_app.models.mistral import Mistral
from serve_app.models.mlp import Mixture
from serve_app.models.ops import Experts


class Mixtral(Mistral):
    """Mistral with a mixture of experts in each layer."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Mistral.DEFAULTS,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000.0,
        "sliding_window": None,
    }

    def make_mlp(self, layer: int) -> Mixture:
        at = f"model.layers.{layer}.mlp"
        experts = Experts(
            f"{at}.experts",
            count=self.config["num_local_experts"],
            top_k=self.config["num_experts_per_tok"],
            width=self.hidden_size,
            inner=self.config["intermediate_size"],
        )
        return Mixture.routed_by(f"{at}.gate", experts)
