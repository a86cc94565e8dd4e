"""Llama, and SmolLM up to 2. Families that differ in a few points extend it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from serve_app.engine.cache_spec import AttentionShape
from serve_app.errors import UnsupportedError
from serve_app.models.mlp import GatedMlp, Mixture
from serve_app.models.ops import (
    Activation,
    Attention,
    Embedding,
    Head,
    Linear,
    Norm,
    Ops,
    Rotary,
    T,
)
from serve_app.models.rotary import read_rotary


@dataclass(frozen=True)
class DecoderLayer:
    """Attention and then an MLP, each behind a norm."""

    input_norm: Norm
    qkv_proj: Linear
    attention: Attention
    o_proj: Linear
    post_attention_norm: Norm
    mlp: GatedMlp | Mixture


class Llama:
    """A decoder with RMS norms, RoPE, grouped-query attention and SwiGLU."""

    # What transformers assumes for keys that config.json leaves out.
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    }
    embedding_scale = 1.0
    residual_scale = 1.0
    logits_scale = 1.0

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config = {**self.DEFAULTS, **config}
        self.activation = self.read_activation()
        self.hidden_size = config["hidden_size"]
        heads = config["num_attention_heads"]
        self.shape = AttentionShape(
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or self.hidden_size // heads,
        )
        self.rotary = self.make_rotary()
        self.embedding = Embedding("model.embed_tokens", config["vocab_size"], self.hidden_size)
        self.layers = [self.make_layer(index) for index in range(config["num_hidden_layers"])]
        self.norm = self.make_norm("model.norm", self.hidden_size)
        self.head = Head("lm_head", self.embedding, tied=config["tie_word_embeddings"])

    def forward(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding, self.embedding_scale)
        residual: T | None = None
        for layer in self.layers:
            x, residual = ops.add_norm(x, residual, layer.input_norm, self.residual_scale)
            x = ops.linear(x, layer.qkv_proj)
            x = ops.attention(x, layer.attention)
            x = ops.linear(x, layer.o_proj)
            x, residual = ops.add_norm(x, residual, layer.post_attention_norm, self.residual_scale)
            x = layer.mlp.forward(ops, x)
        hidden, _ = ops.add_norm(x, residual, self.norm, self.residual_scale)
        return hidden

    def logits(self, ops: Ops[T], hidden: T) -> T:
        return ops.logits(hidden, self.head, self.logits_scale)

    def read_activation(self) -> Activation:
        if self.config["hidden_act"] != "silu":
            raise UnsupportedError(f"it has no {self.config['hidden_act']!r} activation")
        return Activation.SWIGLU

    def make_rotary(self) -> Rotary:
        return read_rotary(self.config, self.shape.head_dim)

    def make_layer(self, index: int) -> DecoderLayer:
        at = f"model.layers.{index}"
        attention = self.make_attention(index)
        return DecoderLayer(
            input_norm=self.make_norm(f"{at}.input_layernorm", self.hidden_size),
            qkv_proj=self.make_qkv(f"{at}.self_attn", attention),
            attention=attention,
            o_proj=Linear({f"{at}.self_attn.o_proj": self.hidden_size}, attention.width),
            post_attention_norm=self.make_norm(f"{at}.post_attention_layernorm", self.hidden_size),
            mlp=self.make_mlp(index),
        )

    def make_qkv(self, at: str, attention: Attention) -> Linear:
        names = f"{at}.q_proj", f"{at}.k_proj", f"{at}.v_proj"
        return Linear(dict(zip(names, attention.qkv_widths, strict=False)), self.hidden_size)

    def make_attention(self, layer: int) -> Attention:
        return Attention(layer, self.shape, scale=self.shape.head_dim**-0.5, rotary=self.rotary)

    def make_head_norms(self, layer: int) -> tuple[Norm, Norm]:
        at = f"model.layers.{layer}.self_attn"
        width = self.shape.head_dim
        return self.make_norm(f"{at}.q_norm", width), self.make_norm(f"{at}.k_norm", width)

    def make_mlp(self, layer: int) -> GatedMlp | Mixture:
        inner = self.config["intermediate_size"]
        return GatedMlp.at(f"model.layers.{layer}.mlp", self.hidden_size, inner, self.activation)

    def make_norm(self, name: str, width: int) -> Norm:
        return Norm(name, width, float(self.config["rms_norm_eps"]))
