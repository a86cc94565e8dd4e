"""Reading the weights that only some families have, for every backend."""

from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.reading import read_norm
from serve_app.models.graph import Graph
from serve_app.models.ops import Attention, Experts, GatedDelta, Norm, Scalar
from serve_app.weights.checkpoint import Checkpoint
from serve_app.weights.formats.base import LinearWeight

Owner: TypeAlias = Attention | Experts | Scalar
Array = TypeVar("Array")


class DeltaWeights(NamedTuple, Generic[Array]):
    """Those of a `GatedDelta`, in float32."""

    convolution: Array  # [taps, channels]
    rates: Array  # [value heads]: the state decays by exp(rate * softplus(step + bias))
    biases: Array


def read_other_tables(checkpoint: Checkpoint, graph: Graph) -> list[LinearWeight]:
    """Those beside the embedding that have a row for each token id."""
    return [checkpoint.linear(t.name, t.rows, t.width) for t in graph.token_tables[1:]]


def read_norms(checkpoint: Checkpoint, graph: Graph) -> dict[Norm, NDArray[np.float32]]:
    """As `read_norm` gives them, with their gains and offsets."""
    norms = {}
    for norm in graph.norms:
        if norm.tensor == "weight":
            stored = read_norm(checkpoint, norm)
        else:
            stored = _floats(checkpoint, norm.tensor and f"{norm.name}.{norm.tensor}", norm.width)
        norms[norm] = np.atleast_2d(stored * np.float32(norm.gain) + np.float32(norm.offset))
    return norms


def read_vectors(checkpoint: Checkpoint, graph: Graph) -> dict[Owner, NDArray[np.float32]]:
    """Attention's sinks, experts' scales, and scalars."""
    vectors: dict[Owner, NDArray[np.float32]] = {}
    for attention in graph.ops(Attention):
        if attention.sinks:
            vectors[attention] = _floats(checkpoint, attention.sinks, attention.shape.heads)
    for experts in graph.ops(Experts):
        vectors[experts] = _floats(checkpoint, experts.scales, experts.count)
    for scalar in graph.ops(Scalar):
        vectors[scalar] = _floats(checkpoint, scalar.name, 1)
    return vectors


def read_delta(checkpoint: Checkpoint, op: GatedDelta) -> DeltaWeights[NDArray[np.float32]]:
    convolution = checkpoint.tensor(f"{op.name}.conv1d.weight", (op.channels, 1, op.taps))
    return DeltaWeights(
        convolution=np.ascontiguousarray(convolution[:, 0].T, np.float32),
        rates=-np.exp(_floats(checkpoint, f"{op.name}.A_log", op.value_heads)),
        biases=_floats(checkpoint, f"{op.name}.dt_bias", op.value_heads),
    )


def _floats(checkpoint: Checkpoint, name: str | None, size: int) -> NDArray[np.float32]:
    """Ones, for a factor that the model does not have."""
    return (checkpoint.tensor(name, (size,)) if name else np.ones(size)).astype(np.float32)
