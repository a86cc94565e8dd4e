"""The two kinds of feed-forward block in a decoder layer."""

from dataclasses import dataclass
from typing import Self

from serve_app.models.ops import Activation, Experts, Linear, Ops, T


@dataclass(frozen=True)
class GatedMlp:
    """Two products, of which one gates the other, and then a third."""

    gate_up_proj: Linear
    down_proj: Linear
    activation: Activation = Activation.SWIGLU

    @classmethod
    def at(cls, module: str, width: int, inner: int, activation: Activation) -> Self:
        """Under the names that most families use."""
        gate_up = Linear({f"{module}.gate_proj": inner, f"{module}.up_proj": inner}, width)
        return cls(gate_up, Linear({f"{module}.down_proj": width}, inner), activation)

    def forward(self, ops: Ops[T], x: T) -> T:
        x = ops.linear(x, self.gate_up_proj)
        x = ops.activate(x, self.activation)
        return ops.linear(x, self.down_proj)


@dataclass(frozen=True)
class Mixture:
    """A router, and the experts that it chooses from."""

    router: Linear
    experts: Experts

    @classmethod
    def routed_by(cls, module: str, experts: Experts) -> Self:
        # Rounding a router would change which experts are chosen, and save next to nothing.
        return cls(Linear({module: experts.count}, experts.width, keeps_floats=True), experts)

    def forward(self, ops: Ops[T], x: T) -> T:
        return ops.experts(x, ops.linear(x, self.router), self.experts)
