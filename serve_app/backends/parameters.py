"""Reading the weights that only some families have, for every backend."""

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.reading import read_embedding_and_head, read_norm
from serve_app.models.graph import Graph
from serve_app.models.ops import Attention, Norm
from serve_app.weights.checkpoint import Checkpoint
from serve_app.weights.formats.base import LinearWeight


def read_tables(checkpoint: Checkpoint, graph: Graph) -> list[LinearWeight]:
    """As `read_embedding_and_head`. Some vision models call a head tied, and store another."""
    head = graph.head
    if graph.images and head and checkpoint.quantized_modules and checkpoint.has_module(head.name):
        shape = head.embedding.rows, head.embedding.width
        return [checkpoint.linear(name, *shape) for name in (head.embedding.name, head.name)]
    return read_embedding_and_head(checkpoint, graph)


def read_norms(checkpoint: Checkpoint, graph: Graph) -> dict[Norm, NDArray[np.float32]]:
    """As `read_norm` gives them, plus their offsets."""
    return {norm: read_norm(checkpoint, norm) + np.float32(norm.offset) for norm in graph.norms}


def read_sinks(checkpoint: Checkpoint, graph: Graph) -> dict[Attention, NDArray[np.float32]]:
    return {
        op: checkpoint.tensor(op.sinks, (op.shape.heads,)).astype(np.float32)
        for op in graph.ops(Attention)
        if op.sinks
    }
