"""What a model keeps of a sequence between steps, and what the engine may do with that."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Self

from serve_app.arithmetic import ceil_div
from serve_app.engine.pictures import ImageLayout

BLOCK_SIZE = 16
NO_WINDOW = 2**30


class AttentionShape(NamedTuple):
    """The heads of an attention layer."""

    heads: int
    kv_heads: int
    head_dim: int


class LayerGroup(NamedTuple):
    """Layers whose caches are alike."""

    layers: tuple[int, ...]
    shape: AttentionShape
    window: int = NO_WINDOW  # how many positions a token sees, itself included


@dataclass(frozen=True)
class CacheSpec:
    """The layout of a model's KV cache, and its abilities. The defaults are a paged cache's."""

    groups: tuple[LayerGroup, ...]
    block_size: int = BLOCK_SIZE  # positions
    can_reuse_prefix: bool = True  # blocks hold the cache itself, and do not only count memory
    can_undo_step: bool = True  # positions can be computed again, after a wrong draft or a failure
    can_split_prompt: bool = True  # a prompt in chunks gives what it gives whole
    causal: bool = True  # else tokens see later ones too, and a step must have its prompts whole
    # With LongRoPE, all keys of a sequence change once it has more tokens than this.
    short_context: int | None = None
    images: ImageLayout | None = None  # if their vectors take the place of tokens' embeddings

    @classmethod
    def of_encoder(cls, shape: AttentionShape) -> Self:
        """Room for one layer's keys and values during a step, after which they are of no use."""
        group = LayerGroup((0,), shape)
        return cls((group,), can_reuse_prefix=False, can_split_prompt=False, causal=False)

    @classmethod
    def paged(cls, layers: Iterable[tuple[AttentionShape, int]]) -> Self:
        """From each attention layer's shape and window, in the model's order."""
        kinds = list(layers)
        by_kind = sorted(range(len(kinds)), key=kinds.__getitem__)
        alike = groupby(by_kind, kinds.__getitem__)
        return cls(tuple(LayerGroup(tuple(members), *kind) for kind, members in alike))

    @property
    def layer_count(self) -> int:
        return sum(len(group.layers) for group in self.groups)

    @property
    def shape(self) -> AttentionShape:
        """The one that all layers have, as the attention kernels require."""
        [shape] = {group.shape for group in self.groups}
        return shape

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_size)

    def block_bytes(self, itemsize: int, head_alignment: int = 1) -> int:
        """Keys and values of one block, over all layers."""
        numbers = 0
        for layers, shape, _ in self.groups:
            head_dim = ceil_div(shape.head_dim, head_alignment) * head_alignment
            numbers += 2 * len(layers) * shape.kv_heads * head_dim
        return self.block_size * numbers * itemsize
