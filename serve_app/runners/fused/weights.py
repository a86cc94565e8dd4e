"""Loading a checkpoint into the kernels' layout."""

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import SetupError
from serve_app.kernels.cpu.decoder import Model
from serve_app.kernels.cpu.matrix import Format, Matrix, padded
from serve_app.kernels.cpu.memory import Arena
from serve_app.kernels.cpu.team import Team
from serve_app.runners.fused.architecture import Architecture
from serve_app.weights.tensors import Tensors

_STORED = {"F32": Format.FLOAT32, "F16": Format.FLOAT16, "BF16": Format.BFLOAT16}
_PIECE = 1 << 20  # numbers read at once, which bounds the memory that loading needs


class Weights:
    """Owns the matrices whose addresses `model` holds."""

    def __init__(self, arch: Architecture, tensors: Tensors, quantize: str, team: Team) -> None:
        self._arch, self._tensors, self._team, self._arena = arch, tensors, team, Arena()
        self._format = {"none": None, "int8": Format.INT8, "int4": Format.INT4}[quantize]
        # Four bits in the embedding or the head would cost more quality than they gain speed.
        outer = Format.INT8 if self._format else None
        self.embedding = self._matrix({"model.embed_tokens": arch.vocabulary}, arch.hidden, outer)
        self.head = self.embedding
        if not arch.tied_embeddings:
            self.head = self._matrix({"lm_head": arch.vocabulary}, arch.hidden, outer)
        self.layers = [self._layer(f"model.layers.{i}.") for i in range(arch.layers)]
        key_start = padded(arch.heads * arch.head_dim)
        head_norms = np.zeros((arch.layers, 2, 0), np.float32)
        if arch.normed_heads:
            head_norms = self._norms(("self_attn.q_norm", "self_attn.k_norm"), arch.head_dim)
        self.model = Model(
            heads=arch.heads,
            kv_heads=arch.kv_heads,
            head_dim=arch.head_dim,
            key_start=key_start,
            value_start=key_start + padded(arch.kv_heads * arch.head_dim),
            epsilon=arch.epsilon,
            rotary_scale=float(arch.rotary_scale),
            frequencies=arch.frequencies,
            windows=np.array(arch.windows, np.int32),
            matrices=np.array([[m.descriptor() for m in layer] for layer in self.layers]),
            norms=self._norms(("input_layernorm", "post_attention_layernorm"), arch.hidden),
            head_norms=head_norms,
            final_norm=tensors.read("model.norm.weight", (arch.hidden,)).astype(np.float32),
            head=np.array([self.head.descriptor()]),
        )

    @property
    def nbytes(self) -> int:
        matrices = {self.embedding, self.head, *(m for layer in self.layers for m in layer)}
        return sum(matrix.nbytes for matrix in matrices)

    def _layer(self, prefix: str) -> list[Matrix]:
        arch = self._arch
        queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        shapes = [
            (qkv, arch.hidden),
            ({"self_attn.o_proj": arch.hidden}, queries),
            ({"mlp.gate_proj": arch.inner, "mlp.up_proj": arch.inner}, arch.hidden),
            ({"mlp.down_proj": arch.hidden}, arch.inner),
        ]
        return [
            self._matrix(
                {prefix + name: rows for name, rows in parts.items()}, columns, self._format
            )
            for parts, columns in shapes
        ]

    def _norms(self, names: tuple[str, str], size: int) -> NDArray[np.float32]:
        pairs = [
            [self._tensors.read(f"model.layers.{i}.{name}.weight", (size,)) for name in names]
            for i in range(self._arch.layers)
        ]
        return np.array(pairs, np.float32)

    def _matrix(self, parts: dict[str, int], columns: int, format: Format | None) -> Matrix:
        """Stack modules that read the same input, given with their row counts."""
        stored = {self._tensors.dtype(f"{name}.weight") for name in parts}
        if unknown := stored - set(_STORED):
            raise SetupError(f"{next(iter(parts))} is stored as {unknown.pop()}, not as floats")
        if format is None:
            format = _STORED[stored.pop()] if len(stored) == 1 else Format.FLOAT32
        total_rows = sum(map(padded, parts.values()))
        matrix = Matrix(total_rows, columns, format, self._arena)
        offset, step = 0, padded(_PIECE // columns)
        for name, rows in parts.items():
            for start in range(0, rows, step):
                piece = slice(start, min(rows, start + step))
                values = self._tensors.read(f"{name}.weight", (rows, columns), piece)
                matrix.fill(offset + start, values, self._team)
            if f"{name}.bias" in self._tensors:
                matrix.bias[offset : offset + rows] = self._tensors.read(f"{name}.bias", (rows,))
            offset += padded(rows)
        return matrix
