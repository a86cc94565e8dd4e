"""Finding a family's weights in a checkpoint, in the same way for every backend."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.context import LoadContext
from serve_app.models.graph import Graph
from serve_app.models.ops import Embedding, Linear, Norm
from serve_app.weights.checkpoint import Checkpoint
from serve_app.weights.formats.base import Dense, LinearWeight, pieces
from serve_app.weights.lora import Adapter, LowRank, check_fit
from serve_app.weights.names import match_names


def read_linear(checkpoint: Checkpoint, linear: Linear) -> list[LinearWeight]:
    modules = linear.modules.items()
    return [checkpoint.linear(name, outputs, linear.inputs) for name, outputs in modules]


def read_norm(checkpoint: Checkpoint, norm: Norm) -> NDArray[np.float32]:
    """[1, width]: its weight. For a layer norm, a second row has the bias."""
    kinds = ("weight", "bias") if norm.centered else ("weight",)
    rows = [checkpoint.tensor(f"{norm.name}.{kind}", (norm.width,)) for kind in kinds]
    return np.array(rows, np.float32)


def read_table(checkpoint: Checkpoint, table: Embedding | None) -> NDArray[Any] | None:
    """One of positions or of token types, if the model has it."""
    if table is None:
        return None
    return checkpoint.tensor(f"{table.name}.weight", (table.rows, table.width))[table.first_row :]


def read_embedding_and_head(checkpoint: Checkpoint, graph: Graph) -> list[LinearWeight]:
    """Just one weight, if it is to serve as both or there is no head."""

    def read(name: str) -> LinearWeight:
        return checkpoint.linear(name, graph.embedding.rows, graph.embedding.width)

    head = graph.head
    if head is None:
        return [read(graph.embedding.name)]
    if not head.tied or head.name in checkpoint.quantized_modules:
        return [read(head.embedding.name), read(head.name)]
    if not checkpoint.has_module(head.name):
        return [read(head.embedding.name)]
    # Tied, yet stored twice. auto-gptq takes the head for both; transformers only if they agree.
    if checkpoint.quantized_modules and not graph.images:
        return [read(head.name)]
    both = [read(head.embedding.name), read(head.name)]
    if checkpoint.quantized_modules:  # some vision models call a head tied, and store another
        return both
    return both[1:] if _are_equal(*both) else both


def checked_adapters(context: LoadContext, graph: Graph) -> list[Adapter]:
    """Each by the family's names, and in the order by which a batch numbers them."""
    shapes = graph.module_shapes
    adapters = []
    for adapter in context.adapters.values():
        ours = {theirs: name for name, theirs in match_names(adapter, shapes).items()}
        for name, pair in adapter.items():
            check_fit(name, pair, shapes[ours[name]] if name in ours else None)
        adapters.append({ours[name]: pair for name, pair in adapter.items()})
    return adapters


def merge_adapter(
    adapter: Adapter, first_outputs: Mapping[str, int], outputs: int
) -> LowRank | None:
    """One LoRA pair for modules that lie side by side, each from its first output on."""
    pairs = {name: adapter[name] for name in first_outputs if name in adapter}
    if not pairs:
        return None
    down = np.concatenate([pair.down for pair in pairs.values()])
    up = np.zeros((outputs, len(down)), np.float32)
    rank = 0
    for name, pair in pairs.items():
        first = first_outputs[name]
        up[first : first + len(pair.up), rank : rank + len(pair.down)] = pair.up
        rank += len(pair.down)
    return LowRank(down, up)


def _are_equal(first: LinearWeight, second: LinearWeight) -> bool:
    if not (isinstance(first, Dense) and isinstance(second, Dense)):
        return False
    return all(
        np.array_equal(first.read(piece), second.read(piece))
        for piece in pieces(first.outputs, first.inputs)
    )
