"""The operations that a family is written in, and the weights that they take.

A weight here is only a name and a shape; a backend loads it. The operations are coarse, so that
each backend can fuse the work inside one. Every value is [tokens, width].
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.cache_spec import NO_WINDOW, AttentionShape
from serve_app.errors import UnsupportedError

T = TypeVar("T")  # a backend's value


@dataclass(frozen=True, eq=False)
class Embedding:
    """A table with a row for each token id, position or token type."""

    name: str
    rows: int
    width: int
    first_row: int = 0  # that of position 0


@dataclass(frozen=True, eq=False)
class Head:
    """The matrix that gives logits. It has the embedding's shape, and if tied its values too."""

    name: str
    embedding: Embedding
    tied: bool
    cap: float = 0.0  # if not 0, a logit x becomes cap * tanh(x / cap)


@dataclass(frozen=True, eq=False)
class Linear:
    """Linear modules that read the same input. Each has a bias if the checkpoint stores one."""

    modules: Mapping[str, int]  # each one's name and outputs, which are returned side by side
    inputs: int
    keeps_floats: bool = False  # `quantize` leaves it alone

    @property
    def name(self) -> str:
        return next(iter(self.modules))


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm, or a layer norm."""

    name: str
    width: int
    epsilon: float
    centered: bool = False  # a layer norm: it first subtracts the mean, and last adds a bias
    offset: float = 0.0  # added to its stored weight
    gain: float = 1.0  # on its stored weight
    tensor: str | None = "weight"  # what its module calls that weight; None if it has none


@dataclass(frozen=True, eq=False)
class Scalar:
    """A tensor of one number."""

    name: str


@dataclass(frozen=True, eq=False)
class Rotary:
    """A rotary position embedding (RoPE) of the start of a head, which is often all of it.

    It pairs the first half of that with the second.
    """

    frequencies: NDArray[np.float32]  # [pairs], in radians a position
    scale: float  # a factor on each rotated pair
    # LongRoPE: all tokens of a sequence of more than `short_context` turn by these instead.
    long_frequencies: NDArray[np.float32] | None = None
    short_context: int | None = None
    axes: tuple[int, ...] = ()  # M-RoPE: for each pair, whether it follows time, row or column

    @property
    def all_frequencies(self) -> NDArray[np.float32]:
        """[1, pairs], or [2, pairs] with the long ones."""
        both = self.frequencies, self.long_frequencies
        return np.stack([row for row in both if row is not None])


class QueryGrowth(NamedTuple):
    """A factor on queries of 1 + rate * log(1 + position // period)."""

    rate: float
    period: int


class Projections(Enum):
    """What an attention layer is given, side by side."""

    Q = 1  # it reads the keys and values that an earlier layer has cached
    QK = 2  # its keys, before their norm and RoPE, are its values too
    QKV = 3


@dataclass(frozen=True, eq=False)
class Attention:
    """Self-attention over the KV cache, after head norms and RoPE if it has them."""

    layer: int  # of the cache
    shape: AttentionShape
    scale: float  # of the products of queries and keys
    window: int = NO_WINDOW
    rotary: Rotary | None = None
    head_norms: tuple[Norm, Norm] | None = None  # of each query head, and of each key head
    value_norm: Norm | None = None
    projections: Projections = Projections.QKV
    gated: bool = False  # each query head is followed by gates, whose sigmoid scales its result
    sees_ahead: bool = True  # in a picture whose tokens are joint
    query_growth: QueryGrowth | None = None
    cap: float = 0.0  # if not 0, a score x becomes cap * tanh(x / cap)
    sinks: str | None = None  # a tensor's name: for each head, a score that has no value
    causal: bool = True  # else a token sees its whole sequence, and none of the above applies

    @property
    def qkv_widths(self) -> tuple[int, ...]:
        heads, kv_heads, head_dim = self.shape
        queries = heads * head_dim * (2 if self.gated else 1)
        return (queries, kv_heads * head_dim, kv_heads * head_dim)[: self.projections.value]

    @property
    def width(self) -> int:
        """Of its result."""
        return self.shape.heads * self.shape.head_dim


@dataclass(frozen=True, eq=False)
class GatedDelta:
    """Linear attention: a short convolution, the gated delta rule, and a gated norm."""

    name: str
    layer: int  # of the states
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int  # of the convolution
    norm: Norm

    @property
    def width(self) -> int:
        """Of its values, its gates and its result."""
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Its queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.width

    @property
    def state_size(self) -> int:
        """A matrix for each value head, and the convolution's last inputs."""
        return self.key_dim * self.width + (self.taps - 1) * self.channels


class Activation(Enum):
    """The function between an MLP's two products."""

    SWIGLU = auto()  # silu(first half) * second half
    CLAMPED_SWIGLU = auto()  # gpt-oss's, only in experts
    GEGLU = auto()  # GELU_TANH(first half) * second half
    GELU = auto()
    GELU_TANH = auto()  # its approximation by tanh


@dataclass(frozen=True, eq=False)
class Experts:
    """Gated MLPs, of which each token takes the `top_k` that a router scores highest.

    Their results are weighted by the softmax of the scores.
    """

    name: str
    count: int
    top_k: int
    width: int
    inner: int
    normalized: bool = True  # the softmax is over the chosen experts, and not over all
    activation: Activation = Activation.SWIGLU
    limit: float = 0.0  # of CLAMPED_SWIGLU
    scales: str | None = None  # a tensor's name: a factor on each expert's result
    interleaved: bool = False  # if all are in one tensor: transposed, with gate and up alternating


_GELUS = {
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


def gelu_named(name: str) -> Activation:
    """As config.json names it."""
    if name not in _GELUS:
        raise UnsupportedError(f"it has no {name!r} activation")
    return _GELUS[name]


class Ops(Protocol[T]):
    """What a backend can compute, on the batch that it is running."""

    def embed(self, embedding: Embedding, scale: float = 1.0) -> T:
        """The rows of the batch's tokens, times `scale`."""
        ...

    def embed_positions(self, embedding: Embedding, token_types: Embedding | None = None) -> T:
        """The rows of the tokens' positions, plus those of their types."""
        ...

    def add_norm(self, x: T, residual: T | None, norm: Norm, scale: float = 1.0) -> tuple[T, T]:
        """The norm of the sum `residual + scale * x`, and that sum. With no residual it is `x`."""
        ...

    def linear(self, x: T, linear: Linear) -> T:
        """This includes each token's LoRA adapter."""
        ...

    def attention(self, qkv: T, attention: Attention) -> T:
        """Cache the keys and values, and attend. `qkv` may be overwritten."""
        ...

    def gated_delta(self, x: T, rates: T, delta: GatedDelta) -> T:
        """`x` has the channels and the gates; `rates` each head's strength and its decay's step."""
        ...

    def activate(self, x: T, activation: Activation) -> T: ...

    def experts(self, x: T, scores: T, experts: Experts) -> T:
        """`scores` is [tokens, experts], and may be overwritten."""
        ...

    def add(self, x: T, y: T) -> T: ...

    def multiply(self, x: T, y: T, scale: float = 1.0) -> T:
        """Number by number, times `scale`."""
        ...

    def gate(self, x: T, gate: T) -> T:
        """`x` times the sigmoid of one number for each token."""
        ...

    def rescale(self, x: T, factor: Scalar) -> T: ...

    def part(self, x: T, start: int, width: int) -> T:
        """Some columns of one module's result."""
        ...

    def logits(self, x: T, head: Head, scale: float = 1.0) -> T:
        """For just the rows that need logits, times `scale`."""
        ...


class Family(Protocol):
    """A model's architecture at the sizes of one config.json.

    Its methods must call the same ops each time, since a backend may record them once.
    """

    def forward(self, ops: Ops[T]) -> T:
        """The last hidden states."""
        ...

    def logits(self, ops: Ops[T], hidden: T) -> T: ...
