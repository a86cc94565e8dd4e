"""What llama.cpp's converter does to some tensors, and how to undo it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import SetupError
from serve_app.weights.gguf.architectures import Architecture

Order = NDArray[np.int32]


class Conversions:
    """For tensors whose shapes have been checked against `config`."""

    def __init__(self, architecture: Architecture, config: Mapping[str, Any]) -> None:
        self._architecture = architecture
        self._config = config

    def row_order(self, name: str, count: int) -> Order | None:
        """Where the file has each of a tensor's `count` outputs, if it has moved them."""
        module = name.removesuffix(".weight").removesuffix(".bias")
        kind = module.rpartition(".")[2]
        if kind in ("q_proj", "k_proj") and self._architecture.pairs_neighbours:
            pairs = np.arange(count, dtype=np.int32).reshape(-1, self._config["head_dim"] // 2, 2)
            return pairs.swapaxes(1, 2).ravel()
        if kind in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"):
            return self._value_order(count, head_dim=1)
        if kind in ("in_proj_qkv", "in_proj_z", "conv1d"):
            return self._value_order(count, self._config["linear_value_head_dim"])
        return None

    def column_order(self, name: str, count: int) -> Order | None:
        """The same for its inputs."""
        if name.endswith("linear_attn.out_proj.weight"):
            return self._value_order(count, self._config["linear_value_head_dim"])
        return None

    def original_values(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        if name.endswith(".A_log"):
            if not (values < 0).all():
                raise SetupError(f"the decay rates for {name} are not all negative")
            logarithms: NDArray[np.float32] = np.log(-values.astype(np.float32))
            return logarithms
        has_offset = name.endswith("norm.weight") and "linear_attn" not in name
        if has_offset and self._architecture.norms_plus_one:
            return values.astype(np.float32) - np.float32(1)
        return values

    def _value_order(self, count: int, head_dim: int) -> Order:
        """Value heads come last. The file has the first of each key head, then their second."""
        key_heads = self._config["linear_num_key_heads"]
        order = np.arange(count, dtype=np.int32)
        values = order[count - self._config["linear_num_value_heads"] * head_dim :]
        values[:] = values.reshape(-1, key_heads, head_dim).swapaxes(0, 1).flatten()
        return order
