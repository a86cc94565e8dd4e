"""Arithmetic on embeddings that both a replica and the ingress do."""

import numpy as np
from numpy.typing import NDArray


def normalized(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each at a length of 1, along the last axis. A vector of zeros stays so."""
    lengths = np.sqrt(np.square(vectors).sum(-1, keepdims=True))
    scaled: NDArray[np.float32] = vectors / np.maximum(lengths, np.float32(1e-12))
    return scaled
