"""BERT: MiniLM, e5, bge and most cross-encoders."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from serve_app.engine.cache_spec import AttentionShape
from serve_app.errors import UnsupportedError
from serve_app.models.ops import Attention, Embedding, Linear, Norm, Ops, T, gelu_named


@dataclass(frozen=True)
class EncoderLayer:
    """Attention and then a plain MLP, each followed by a layer norm."""

    qkv: Linear
    attention_output: Linear
    attention_norm: Norm
    intermediate: Linear
    output: Linear
    output_norm: Norm


class Bert:
    """An encoder with learned positions and token types, in which each token sees all others."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 2,
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config = {**self.DEFAULTS, **config}
        if config.get("is_decoder"):
            raise UnsupportedError("it is set up as a decoder")
        if config.get("position_embedding_type", "absolute") != "absolute":
            raise UnsupportedError("its positions are relative")
        self.activation = gelu_named(config["hidden_act"])
        self.hidden_size = width = config["hidden_size"]
        heads = config["num_attention_heads"]
        shape = AttentionShape(heads, heads, width // heads)
        # Nothing is kept after a step, so all layers take turns in the cache of one.
        self.attention = Attention(0, shape, scale=shape.head_dim**-0.5, causal=False)
        self.embedding = Embedding("embeddings.word_embeddings", config["vocab_size"], width)
        self.positions = Embedding(
            "embeddings.position_embeddings",
            config["max_position_embeddings"],
            width,
            first_row=self.first_position(),
        )
        types = config["type_vocab_size"]
        self.token_types = Embedding("embeddings.token_type_embeddings", types, width)
        self.norm = self.make_norm("embeddings.LayerNorm")
        self.layers = [self.make_layer(index) for index in range(config["num_hidden_layers"])]

    def forward(self, ops: Ops[T]) -> T:
        tokens = ops.embed(self.embedding)
        positions = ops.embed_positions(self.positions, self.token_types)
        hidden, _ = ops.add_norm(tokens, positions, self.norm)
        for layer in self.layers:
            x = ops.linear(hidden, layer.qkv)
            x = ops.attention(x, self.attention)
            x = ops.linear(x, layer.attention_output)
            hidden, _ = ops.add_norm(x, hidden, layer.attention_norm)
            x = ops.linear(hidden, layer.intermediate)
            x = ops.activate(x, self.activation)
            x = ops.linear(x, layer.output)
            hidden, _ = ops.add_norm(x, hidden, layer.output_norm)
        return hidden

    def logits(self, ops: Ops[T], hidden: T) -> T:
        raise UnsupportedError("it is an encoder, which cannot generate")

    def first_position(self) -> int:
        return 0

    def make_layer(self, index: int) -> EncoderLayer:
        at = f"encoder.layer.{index}"
        hidden = self.hidden_size
        inner = self.config["intermediate_size"]
        qkv = {f"{at}.attention.self.{part}": hidden for part in ("query", "key", "value")}
        return EncoderLayer(
            qkv=Linear(qkv, hidden),
            attention_output=Linear({f"{at}.attention.output.dense": hidden}, hidden),
            attention_norm=self.make_norm(f"{at}.attention.output.LayerNorm"),
            intermediate=Linear({f"{at}.intermediate.dense": inner}, hidden),
            output=Linear({f"{at}.output.dense": hidden}, inner),
            output_norm=self.make_norm(f"{at}.output.LayerNorm"),
        )

    def make_norm(self, name: str) -> Norm:
        return Norm(name, self.hidden_size, float(self.config["layer_norm_eps"]), centered=True)


class Roberta(Bert):
    """RoBERTa and XLM-RoBERTa: BERT, with positions that start after the padding token's id."""

    def first_position(self) -> int:
        return int(self.config.get("pad_token_id", 1)) + 1
