"""Loading a checkpoint, and its adapters, for the decoder kernel."""

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu.decoder import Model
from serve_app.kernels.cpu.matrix import DESCRIPTOR, Format, Matrix
from serve_app.kernels.cpu.memory import Arena
from serve_app.runners.fused.architecture import Architecture
from serve_app.runners.fused.disk_cache import cached
from serve_app.runners.packing import Packer, Parts, offsets, pieces, stacked_rows
from serve_app.runners.source import Source
from serve_app.weights.lora import Adapter, check_fit


class Weights:
    """Owns the matrices whose addresses `model` holds."""

    def __init__(self, arch: Architecture, source: Source) -> None:
        self._arch, self._source, self._arena = arch, source, Arena()
        self._low_rank: list[Matrix] = []
        tensors = source.tensors
        stacks = [_stacks(arch, layer) for layer in range(arch.layers)]
        matrices = iter(cached(source, lambda: _pack(source, arch, stacks)))
        self.layers = [[next(matrices) for _ in layer] for layer in stacks]
        self.embedding = next(matrices)
        self.head = next(matrices, self.embedding)
        adapters = np.zeros((len(source.adapters), arch.layers, 4, 2), DESCRIPTOR)
        shapes = {n: (r, k) for layer in stacks for parts, k in layer for n, r in parts.items()}
        for index, adapter in enumerate(source.adapters.values()):
            for name, pair in adapter.items():
                check_fit(name, pair, shapes.get(name))
            adapters[index] = [
                [self._adapt(adapter, *stack) for stack in layer] for layer in stacks
            ]
        head_norms = np.zeros((arch.layers, 2, 0), np.float32)
        if arch.normed_heads:
            head_norms = self._norms(("self_attn.q_norm", "self_attn.k_norm"), arch.head_dim)
        _, key_start, value_start = offsets(stacks[0][0][0]).values()
        self.model = Model(
            key_start=key_start,
            value_start=value_start,
            epsilon=arch.epsilon,
            rotary_scale=float(arch.rotary_scale),
            frequencies=arch.frequencies,
            windows=np.array(arch.windows, np.int32),
            matrices=np.array([[m.descriptor() for m in layer] for layer in self.layers]),
            norms=self._norms(("input_layernorm", "post_attention_layernorm"), arch.hidden),
            head_norms=head_norms,
            final_norm=tensors.read("model.norm.weight", (arch.hidden,)).astype(np.float32),
            head=np.array([self.head.descriptor()]),
            adapters=adapters,
        )

    @property
    def nbytes(self) -> int:
        matrices = {self.embedding, self.head, *(m for layer in self.layers for m in layer)}
        return sum(matrix.nbytes for matrix in matrices)

    def _norms(self, names: tuple[str, str], size: int) -> NDArray[np.float32]:
        read = self._source.tensors.read
        pairs = [
            [read(f"model.layers.{i}.{name}.weight", (size,)) for name in names]
            for i in range(self._arch.layers)
        ]
        return np.array(pairs, np.float32)

    def _adapt(self, adapter: Adapter, parts: Parts, inputs: int) -> NDArray[np.void]:
        """One LoRA pair for a whole stack: the parts' ranks side by side."""
        pairs = {name: adapter[name] for name in parts if name in adapter}
        if not pairs:
            return np.zeros(2, DESCRIPTOR)  # no tiles, so no work
        down = np.concatenate([pair.down for pair in pairs.values()])
        up = np.zeros((stacked_rows(parts), len(down)), np.float32)
        rank = 0
        for name, pair in pairs.items():
            up[offsets(parts)[name] :][: len(pair.up), rank : rank + len(pair.down)] = pair.up
            rank += len(pair.down)
        for values in (down, up):
            self._low_rank.append(Matrix(len(values), values.shape[1], Format.FLOAT32, self._arena))
            self._low_rank[-1].fill(0, values, self._source.team)
        return np.array([matrix.descriptor() for matrix in self._low_rank[-2:]])


def _pack(
    source: Source, arch: Architecture, stacks: list[list[tuple[Parts, int]]]
) -> list[Matrix]:
    """The layers' matrices, the embedding, and the head unless that is the embedding."""
    packer, names = Packer(source), dict.fromkeys(_embedding_and_head(source, arch))
    outer = [packer.load({name: arch.vocabulary}, arch.hidden, True) for name in names]
    return [packer.load(*stack) for layer in stacks for stack in layer] + outer


def _embedding_and_head(source: Source, arch: Architecture) -> tuple[str, str]:
    embedding, head, tensors = "model.embed_tokens", "lm_head", source.tensors
    if not arch.tied_embeddings or f"{head}.qweight" in tensors:
        return embedding, head
    if f"{head}.weight" not in tensors:
        return embedding, embedding
    # Tied, yet stored twice. auto-gptq takes the head for both; transformers only if they agree.
    shape = arch.vocabulary, arch.hidden
    pairs = (
        [tensors.read(f"{n}.weight", shape, p) for n in (embedding, head)] for p in pieces(*shape)
    )
    return head if source.gptq or all(np.array_equal(a, b) for a, b in pairs) else embedding, head


def _stacks(arch: Architecture, layer: int) -> list[tuple[Parts, int]]:
    """A layer's four matrices: the modules in each, and the width of their input."""
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
    qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
    return [
        (qkv, arch.hidden),
        ({f"{attention}.o_proj": arch.hidden}, queries),
        ({f"{mlp}.gate_proj": arch.inner, f"{mlp}.up_proj": arch.inner}, arch.hidden),
        ({f"{mlp}.down_proj": arch.hidden}, arch.inner),
    ]
