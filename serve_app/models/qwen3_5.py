"""The language model of Qwen3.5, with experts or without."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from serve_app.errors import UnsupportedError
from serve_app.models.llama import Llama
from serve_app.models.mlp import GatedMlp, Mixture
from serve_app.models.ops import Attention, Experts, GatedDelta, Linear, Norm, Ops, Rotary, T
from serve_app.models.rotary import read_rotary, rope_settings


@dataclass(frozen=True)
class DeltaNet:
    """Linear attention, with its projections."""

    in_proj: Linear
    rates_proj: Linear
    delta: GatedDelta
    out_proj: Linear

    def forward(self, ops: Ops[T], x: T) -> T:
        x = ops.gated_delta(ops.linear(x, self.in_proj), ops.linear(x, self.rates_proj), self.delta)
        return ops.linear(x, self.out_proj)


@dataclass(frozen=True)
class WithSharedExpert(Mixture):
    """A mixture, plus an MLP that every token takes, behind a gate."""

    shared: GatedMlp
    shared_gate: Linear

    def forward(self, ops: Ops[T], x: T) -> T:
        shared = ops.gate(self.shared.forward(ops, x), ops.linear(x, self.shared_gate))
        return ops.add(super().forward(ops, x), shared)


class Qwen35(Llama):
    """Linear attention in most layers, and in the others gated attention with head norms."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "full_attention_interval": 4,
        "head_dim": 256,
        "layer_types": None,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "mrope_section": (11, 11, 10),
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.25,
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        recurrent = [index for index in range(len(self.layers)) if not self.attends(index)]
        if len(recurrent) == len(self.layers):
            raise UnsupportedError("it has no layer of full attention")
        self.delta_nets = {
            layer: self.make_delta_net(layer, i) for i, layer in enumerate(recurrent)
        }

    def forward(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding)
        residual: T | None = None
        for index, layer in enumerate(self.layers):
            x, residual = ops.add_norm(x, residual, layer.input_norm)
            if index in self.delta_nets:
                x = self.delta_nets[index].forward(ops, x)
            else:
                x = ops.linear(x, layer.qkv_proj)
                x = ops.attention(x, layer.attention)
                x = ops.linear(x, layer.o_proj)
            x, residual = ops.add_norm(x, residual, layer.post_attention_norm)
            x = layer.mlp.forward(ops, x)
        hidden, _ = ops.add_norm(x, residual, self.norm)
        return hidden

    def attends(self, layer: int) -> bool:
        if layer_types := self.config["layer_types"]:
            return bool(layer_types[layer] == "full_attention")
        return not (layer + 1) % self.config["full_attention_interval"]

    def make_rotary(self) -> Rotary:
        rope = rope_settings(self.config)
        width = int(self.shape.head_dim * rope.pop("partial_rotary_factor"))
        # The pairs take the three axes in turn, until an axis has had its share.
        shares = rope["mrope_section"]
        axes = [pair % 3 if pair // 3 < shares[pair % 3] else 0 for pair in range(width // 2)]
        return replace(read_rotary(rope, width), axes=tuple(axes))

    def make_attention(self, layer: int) -> Attention:
        return replace(
            super().make_attention(sum(map(self.attends, range(layer)))),
            head_norms=self.make_head_norms(layer),
            gated=True,
        )

    def make_norm(self, name: str, width: int) -> Norm:
        return replace(super().make_norm(name, width), offset=1.0)

    def make_delta_net(self, layer: int, state_layer: int) -> DeltaNet:
        config = self.config
        at = f"model.layers.{layer}.linear_attn"
        delta = GatedDelta(
            at,
            state_layer,
            key_heads=config["linear_num_key_heads"],
            key_dim=config["linear_key_head_dim"],
            value_heads=config["linear_num_value_heads"],
            value_dim=config["linear_value_head_dim"],
            taps=config["linear_conv_kernel_dim"],
            norm=super().make_norm(f"{at}.norm", config["linear_value_head_dim"]),
        )
        inputs = {f"{at}.in_proj_qkv": delta.channels, f"{at}.in_proj_z": delta.width}
        rates = {f"{at}.in_proj_b": delta.value_heads, f"{at}.in_proj_a": delta.value_heads}
        return DeltaNet(
            in_proj=Linear(inputs, self.hidden_size),
            # Small, and an error in a decay compounds from token to token.
            rates_proj=Linear(rates, self.hidden_size, keeps_floats=True),
            delta=delta,
            out_proj=Linear({f"{at}.out_proj": self.hidden_size}, delta.width),
        )


class Qwen35Moe(Qwen35):
    """Qwen3.5 with a mixture of experts, and a shared one, in each layer."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Qwen35.DEFAULTS,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 2,
    }

    def make_mlp(self, layer: int) -> Mixture:
        config = self.config
        at = f"model.layers.{layer}.mlp"
        width = self.hidden_size
        experts = Experts(
            f"{at}.experts",
            count=config["num_experts"],
            top_k=config["num_experts_per_tok"],
            width=width,
            inner=config["moe_intermediate_size"],
        )
        shared_inner = config["shared_expert_intermediate_size"]
        return WithSharedExpert(
            router=Mixture.routed_by(f"{at}.gate", experts).router,
            experts=experts,
            shared=GatedMlp.at(f"{at}.shared_expert", width, shared_inner, self.activation),
            shared_gate=Linear({f"{at}.shared_expert_gate": 1}, width, keeps_floats=True),
        )
