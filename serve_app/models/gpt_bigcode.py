"""GPTBigCode: StarCoder and WizardCoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from serve_app.engine.cache_spec import AttentionShape
from serve_app.errors import UnsupportedError
from serve_app.models.ops import Attention, Embedding, Head, Linear, Norm, Ops, T, gelu_named


@dataclass(frozen=True)
class GptLayer:
    """Attention and then a plain MLP, each behind a layer norm."""

    ln_1: Norm
    c_attn: Linear
    attention: Attention
    attn_proj: Linear
    ln_2: Norm
    c_fc: Linear
    mlp_proj: Linear


class GptBigCode:
    """GPT-2's layer norms, learned positions and GELU, with one KV head for all query heads."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if not config.get("multi_query", True):
            raise UnsupportedError("its queries, keys and values alternate head by head")
        self.config = config
        self.activation = gelu_named(config.get("activation_function", "gelu_pytorch_tanh"))
        self.hidden_size = config["n_embd"]
        self.embedding = Embedding("transformer.wte", config["vocab_size"], self.hidden_size)
        self.positions = Embedding("transformer.wpe", config["n_positions"], self.hidden_size)
        self.layers = [self.make_layer(index) for index in range(config["n_layer"])]
        self.norm = self.make_norm("transformer.ln_f")
        self.head = Head("lm_head", self.embedding, tied=config.get("tie_word_embeddings", True))

    def forward(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding)
        residual = ops.embed_positions(self.positions)
        for layer in self.layers:
            x, residual = ops.add_norm(x, residual, layer.ln_1)
            x = ops.linear(x, layer.c_attn)
            x = ops.attention(x, layer.attention)
            x = ops.linear(x, layer.attn_proj)
            x, residual = ops.add_norm(x, residual, layer.ln_2)
            x = ops.linear(x, layer.c_fc)
            x = ops.activate(x, self.activation)
            x = ops.linear(x, layer.mlp_proj)
        hidden, _ = ops.add_norm(x, residual, self.norm)
        return hidden

    def logits(self, ops: Ops[T], hidden: T) -> T:
        return ops.logits(hidden, self.head)

    def make_layer(self, index: int) -> GptLayer:
        at = f"transformer.h.{index}"
        hidden = self.hidden_size
        inner = self.config.get("n_inner") or 4 * hidden
        heads = self.config["n_head"]
        shape = AttentionShape(heads, kv_heads=1, head_dim=hidden // heads)
        scale = shape.head_dim**-0.5 if self.config.get("scale_attn_weights", True) else 1.0
        attention = Attention(index, shape, scale)
        return GptLayer(
            ln_1=self.make_norm(f"{at}.ln_1"),
            c_attn=Linear({f"{at}.attn.c_attn": sum(attention.qkv_widths)}, hidden),
            attention=attention,
            attn_proj=Linear({f"{at}.attn.c_proj": hidden}, hidden),
            ln_2=self.make_norm(f"{at}.ln_2"),
            c_fc=Linear({f"{at}.mlp.c_fc": inner}, hidden),
            mlp_proj=Linear({f"{at}.mlp.c_proj": hidden}, inner),
        )

    def make_norm(self, name: str) -> Norm:
        epsilon = float(self.config.get("layer_norm_epsilon", 1e-5))
        return Norm(name, self.hidden_size, epsilon, centered=True)
