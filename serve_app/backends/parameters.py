"""Reading the weights that are neither a linear module nor a table, for every backend."""

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.reading import read_norm
from serve_app.models.graph import Graph
from serve_app.models.ops import Attention, Norm
from serve_app.weights.checkpoint import Checkpoint


def read_norms(checkpoint: Checkpoint, graph: Graph) -> dict[Norm, NDArray[np.float32]]:
    """As `read_norm` gives them, plus their offsets."""
    return {norm: read_norm(checkpoint, norm) + np.float32(norm.offset) for norm in graph.norms}


def read_sinks(checkpoint: Checkpoint, graph: Graph) -> dict[Attention, NDArray[np.float32]]:
    return {
        op: checkpoint.tensor(op.sinks, (op.shape.heads,)).astype(np.float32)
        for op in graph.ops(Attention)
        if op.sinks
    }
