"""The language model of Gemma 4."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from serve_app.engine.cache_spec import AttentionShape
from serve_app.errors import UnsupportedError
from serve_app.models.gemma import Gemma3
from serve_app.models.mlp import GatedMlp
from serve_app.models.ops import (
    Activation,
    Attention,
    Embedding,
    Experts,
    Linear,
    Norm,
    Ops,
    Projections,
    Rotary,
    Scalar,
    T,
)
from serve_app.models.rotary import read_rotary


@dataclass(frozen=True)
class ParallelExperts:
    """Experts beside a layer's MLP, with norms of their own."""

    mlp_norm: Norm
    router_norm: Norm
    router: Linear
    pre_norm: Norm
    experts: Experts
    post_norm: Norm

    def forward(self, ops: Ops[T], from_mlp: T, residual: T) -> T:
        scores = ops.linear(_normed(ops, residual, self.router_norm), self.router)
        x = ops.experts(_normed(ops, residual, self.pre_norm), scores, self.experts)
        return ops.add(_normed(ops, from_mlp, self.mlp_norm), _normed(ops, x, self.post_norm))


@dataclass(frozen=True)
class LayerInput:
    """A branch that gates one layer's part of a second embedding, and of the first's projection."""

    start: int
    projection_norm: Norm
    gate: Linear
    projection: Linear
    post_norm: Norm

    def forward(self, ops: Ops[T], x: T, embedded: T, projected: T) -> T:
        width = self.projection_norm.width
        own = _normed(ops, ops.part(projected, self.start, width), self.projection_norm)
        own = ops.add(own, ops.part(embedded, self.start, width))
        gate = ops.activate(ops.linear(x, self.gate), Activation.GELU_TANH)
        branch = ops.linear(ops.multiply(gate, own, 2**-0.5), self.projection)
        return ops.add(x, _normed(ops, branch, self.post_norm))


class Gemma4(Gemma3):
    """Gemma 3 with wider heads in its full layers, a norm on values, and a factor on each layer.

    The small ones add an input to each layer, and their last layers read earlier ones' caches.
    """

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Gemma3.DEFAULTS,
        "attention_k_eq_v": False,
        "enable_moe_block": False,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "num_global_key_value_heads": None,
        "num_kv_shared_layers": 0,
        "query_pre_attn_scalar": 1,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
        },
        "sliding_window": 512,
        "use_double_wide_mlp": False,
        "vocab_size": 262_144,
        "vocab_size_per_layer_input": 262_144,
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        layers = range(len(self.layers))
        self.scalars = [Scalar(f"model.layers.{index}.layer_scalar") for index in layers]
        self.experts = [self.make_experts(i) for i in layers if self.config["enable_moe_block"]]
        self.input_width = self.config["hidden_size_per_layer_input"] or 0
        self.inputs = [self.make_layer_input(index) for index in layers if self.input_width]
        width = len(layers) * self.input_width
        rows = self.config["vocab_size_per_layer_input"]
        if width and rows < self.embedding.rows:
            raise UnsupportedError("some of its tokens have no row in its second embedding")
        self.input_table = Embedding("model.embed_tokens_per_layer", rows, width)
        self.input_proj = Linear({"model.per_layer_model_projection": width}, self.hidden_size)

    def forward(self, ops: Ops[T]) -> T:
        residual = ops.embed(self.embedding, self.embedding_scale)
        if self.inputs:
            embedded = ops.embed(self.input_table, self.input_width**0.5)
            projected = ops.linear(residual, self.input_proj)
        for index, layer in enumerate(self.layers):
            pre_mlp_norm, post_mlp_norm = self.mlp_norms[index]
            x = ops.linear(_normed(ops, residual, layer.input_norm), layer.qkv_proj)
            x = ops.attention(x, layer.attention)
            x = _normed(ops, ops.linear(x, layer.o_proj), layer.post_attention_norm)
            x, residual = ops.add_norm(x, residual, pre_mlp_norm)
            x = layer.mlp.forward(ops, x)
            if self.experts:
                x = self.experts[index].forward(ops, x, residual)
            residual = ops.add(residual, _normed(ops, x, post_mlp_norm))
            if self.inputs:
                residual = self.inputs[index].forward(ops, residual, embedded, projected)
            residual = ops.rescale(residual, self.scalars[index])
        return _normed(ops, residual, self.norm)

    def slides(self, layer: int) -> bool:
        return layer < self.config["num_hidden_layers"] - 1 and super().slides(layer)

    def make_rotary(self) -> Rotary:
        own = self.config["rope_parameters"]["full_attention"]
        return read_rotary({**self.config, "rope_parameters": own}, self._full_shape.head_dim)

    def make_attention(self, layer: int) -> Attention:
        slides = self.slides(layer)
        shape = self.shape if slides else self._full_shape
        at = f"model.layers.{layer}.self_attn"
        query_norm, key_norm = (self.make_norm(f"{at}.{x}_norm", shape.head_dim) for x in "qk")
        attention = replace(
            super().make_attention(layer),
            shape=shape,
            head_norms=(query_norm, key_norm),
            value_norm=replace(key_norm, tensor=None),
            sees_ahead=slides,
        )
        if layer >= self._cached_layers:
            source = max(i for i in range(self._cached_layers) if self.slides(i) == slides)
            norms = query_norm, replace(key_norm, tensor=None)
            return replace(attention, layer=source, projections=Projections.Q, head_norms=norms)
        if self.config["attention_k_eq_v"] and not slides:
            return replace(attention, projections=Projections.QK)
        return attention

    def make_mlp(self, layer: int) -> GatedMlp:
        is_double = self.config["use_double_wide_mlp"] and layer >= self._cached_layers
        inner = self.config["intermediate_size"] * (2 if is_double else 1)
        return GatedMlp.at(f"model.layers.{layer}.mlp", self.hidden_size, inner, self.activation)

    def make_norm(self, name: str, width: int) -> Norm:
        return replace(super().make_norm(name, width), offset=0.0)

    def make_experts(self, layer: int) -> ParallelExperts:
        at = f"model.layers.{layer}"
        width = self.hidden_size
        experts = Experts(
            f"{at}.experts",
            count=self.config["num_experts"],
            top_k=self.config["top_k_experts"],
            width=width,
            inner=self.config["moe_intermediate_size"],
            activation=self.activation,
            scales=f"{at}.router.per_expert_scale",
        )
        router_norm = self.make_norm(f"{at}.router", width)
        return ParallelExperts(
            mlp_norm=self.make_norm(f"{at}.post_feedforward_layernorm_1", width),
            router_norm=replace(router_norm, tensor="scale", gain=width**-0.5),
            router=Linear({f"{at}.router.proj": experts.count}, width, keeps_floats=True),
            pre_norm=self.make_norm(f"{at}.pre_feedforward_layernorm_2", width),
            experts=experts,
            post_norm=self.make_norm(f"{at}.post_feedforward_layernorm_2", width),
        )

    def make_layer_input(self, layer: int) -> LayerInput:
        at = f"model.layers.{layer}"
        width = self.input_width
        norm = self.make_norm("model.per_layer_projection_norm", width)
        return LayerInput(
            start=layer * width,
            # The projection is to be divided by sqrt(hidden_size), which only epsilon can tell.
            projection_norm=replace(norm, epsilon=norm.epsilon * self.hidden_size),
            gate=Linear({f"{at}.per_layer_input_gate": width}, self.hidden_size),
            projection=Linear({f"{at}.per_layer_projection": self.hidden_size}, width),
            post_norm=self.make_norm(f"{at}.post_per_layer_input_norm", self.hidden_size),
        )

    @property
    def _cached_layers(self) -> int:
        return int(self.config["num_hidden_layers"] - self.config["num_kv_shared_layers"])

    @property
    def _full_shape(self) -> AttentionShape:
        config = self.config
        own = {"head_dim": config["global_head_dim"]}
        if config["attention_k_eq_v"] and config["num_global_key_value_heads"]:
            own["num_key_value_heads"] = config["num_global_key_value_heads"]
        if "per_layer_config" in config:  # as transformers saves the same
            stated = {int(layer): value for layer, value in config["per_layer_config"].items()}
            own = stated.get(config["num_hidden_layers"] - 1, {})
            full = [i for i in range(config["num_hidden_layers"]) if own and not self.slides(i)]
            if stated != dict.fromkeys(full, own) or {*own} - {"head_dim", "num_key_value_heads"}:
                raise UnsupportedError("its layers differ in more than its full layers' heads")
        kv_heads = own.get("num_key_value_heads", self.shape.kv_heads)
        return AttentionShape(self.shape.heads, kv_heads, own.get("head_dim", self.shape.head_dim))


def _normed(ops: Ops[T], x: T, norm: Norm) -> T:
    return ops.add_norm(x, None, norm)[0]
