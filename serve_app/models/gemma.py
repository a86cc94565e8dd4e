"""Gemma 2, and the language model of Gemma 3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from serve_app.errors import UnsupportedError
from serve_app.models.mistral import Mistral
from serve_app.models.ops import Activation, Attention, Norm, Ops, Rotary, T
from serve_app.models.rotary import read_rotary


class Gemma2(Mistral):
    """Llama with a norm after each branch too, GeGLU, soft caps, and a window in some layers."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Mistral.DEFAULTS,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "tie_word_embeddings": True,
        "vocab_size": 256_000,
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.embedding_scale = self.hidden_size**0.5
        self.head = replace(self.head, cap=self.config["final_logit_softcapping"] or 0.0)
        self.mlp_norms = [self.make_mlp_norms(index) for index in range(len(self.layers))]

    def forward(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding, self.embedding_scale)
        residual: T | None = None
        for layer, (pre_mlp_norm, post_mlp_norm) in zip(self.layers, self.mlp_norms, strict=True):
            x, residual = ops.add_norm(x, residual, layer.input_norm)
            x = ops.linear(x, layer.qkv_proj)
            x = ops.attention(x, layer.attention)
            x = ops.linear(x, layer.o_proj)
            x, _ = ops.add_norm(x, None, layer.post_attention_norm)
            x, residual = ops.add_norm(x, residual, pre_mlp_norm)
            x = layer.mlp.forward(ops, x)
            x, _ = ops.add_norm(x, None, post_mlp_norm)
        hidden, _ = ops.add_norm(x, residual, self.norm)
        return hidden

    def read_activation(self) -> Activation:
        if self.config["hidden_activation"] != "gelu_pytorch_tanh":
            raise UnsupportedError(f"it has no {self.config['hidden_activation']!r} activation")
        return Activation.GEGLU

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def make_attention(self, layer: int) -> Attention:
        scale = self.config["query_pre_attn_scalar"] ** -0.5
        cap = self.config["attn_logit_softcapping"] or 0.0
        return replace(super().make_attention(layer), scale=scale, cap=cap)

    def make_norm(self, name: str, width: int) -> Norm:
        return replace(super().make_norm(name, width), offset=1.0)

    def make_mlp_norms(self, layer: int) -> list[Norm]:
        names = (f"model.layers.{layer}.{side}_feedforward_layernorm" for side in ("pre", "post"))
        return [self.make_norm(name, self.hidden_size) for name in names]


class Gemma3(Gemma2):
    """Gemma 2 with head norms in place of attention's cap, and a second RoPE for its windows."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Gemma2.DEFAULTS,
        "final_logit_softcapping": None,
        "max_position_embeddings": 131_072,
        "rope_local_base_freq": 10_000.0,
        "rope_theta": 1_000_000.0,
        "sliding_window_pattern": 6,
        "vocab_size": 262_208,
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        config = {**self.DEFAULTS, **config}
        local = {"rope_theta": config["rope_local_base_freq"], "rope_scaling": None}
        self.local_rotary = _rotary_of("sliding_attention", config | local)
        super().__init__(config)

    def make_rotary(self) -> Rotary:
        return _rotary_of("full_attention", self.config)

    def slides_by_default(self, layer: int) -> bool:
        return bool((layer + 1) % self.config["sliding_window_pattern"])

    def make_attention(self, layer: int) -> Attention:
        return replace(
            super().make_attention(layer),
            rotary=self.local_rotary if self.slides(layer) else self.rotary,
            head_norms=self.make_head_norms(layer),
            cap=0.0,
        )


def _rotary_of(layer_type: str, config: Mapping[str, Any]) -> Rotary:
    own = (config.get("rope_parameters") or {}).get(layer_type) or {}
    scaling = own | (config.get("rope_scaling") or {})
    return read_rotary(
        {**config, "rope_parameters": scaling, "rope_scaling": None}, config["head_dim"]
    )
