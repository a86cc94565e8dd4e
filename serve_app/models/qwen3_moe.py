"""Qwen3 with experts, such as Qwen3-30B-A3B and Qwen3-Coder."""

from collections.abc import Mapping
from typing import Any, ClassVar

from serve_app.models.mlp import GatedMlp, Mixture
from serve_app.models.ops import Experts
from serve_app.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    """Qwen3 with a mixture of experts in some layers, or in all."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Qwen3.DEFAULTS,
        "decoder_sparse_step": 1,
        "head_dim": None,
        "mlp_only_layers": None,
        "norm_topk_prob": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
    }

    def slides(self, layer: int) -> bool:
        return bool(self.config.get("use_sliding_window"))

    def make_mlp(self, layer: int) -> GatedMlp | Mixture:
        config = self.config
        count = config.get("num_local_experts", config["num_experts"])  # as transformers saves it
        is_dense = layer in (config["mlp_only_layers"] or ())
        if is_dense or not count or (layer + 1) % config["decoder_sparse_step"]:
            return super().make_mlp(layer)
        at = f"model.layers.{layer}.mlp"
        experts = Experts(
            f"{at}.experts",
            count=count,
            top_k=config["num_experts_per_tok"],
            width=self.hidden_size,
            inner=config["moe_intermediate_size"],
            normalized=config["norm_topk_prob"],
        )
        return Mixture.routed_by(f"{at}.gate", experts)
