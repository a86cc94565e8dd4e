"""Loading the small layers that follow a model's pooling."""

import numpy as np

from serve_app.engine.pooler import DenseLayer, Floats, Pooler
from serve_app.errors import SetupError
from serve_app.weights.checkpoint import Checkpoint
from serve_app.weights.folder import FolderCheckpoint
from serve_app.weights.formats.base import Dense
from serve_app.weights.pooling import DenseModule, PoolingSpec


def load_pooler(spec: PoolingSpec, checkpoint: Checkpoint) -> Pooler:
    if spec.answer_tokens:
        return Pooler(spec.modes, [_yes_less_no(checkpoint, *spec.answer_tokens)])
    return Pooler(spec.modes, [_layer(module, checkpoint) for module in spec.dense], spec.normalize)


def _layer(module: DenseModule, checkpoint: Checkpoint) -> DenseLayer:
    if module.subfolder:
        checkpoint = FolderCheckpoint(checkpoint.path / module.subfolder, {})
    dense = _floats(checkpoint, module.name, module.outputs, module.inputs)
    bias = 0.0 if dense.bias is None else dense.bias.astype(np.float32)
    return DenseLayer(_rows(dense, 0, module.outputs), bias, module.activation)


def _yes_less_no(checkpoint: Checkpoint, yes: int, no: int) -> DenseLayer:
    """The sigmoid of that difference is the chance of "yes", so two rows of the head are enough."""
    config = checkpoint.config
    name = "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    head = _floats(checkpoint, name, config["vocab_size"], config["hidden_size"])
    return DenseLayer(_rows(head, yes, 1) - _rows(head, no, 1))


def _floats(checkpoint: Checkpoint, name: str, outputs: int, inputs: int) -> Dense:
    weight = checkpoint.linear(name, outputs, inputs)
    if not isinstance(weight, Dense):
        raise SetupError(f"its {name} is quantized, and a layer after the pooling must be floats")
    return weight


def _rows(dense: Dense, first: int, count: int) -> Floats:
    return dense.read(slice(first, first + count)).astype(np.float32)
