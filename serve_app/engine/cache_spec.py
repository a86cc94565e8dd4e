"""What a model keeps of a sequence between steps, and what the engine may do with that."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Self

from serve_app.arithmetic import ceil_div
from serve_app.engine.pictures import ImageLayout

BLOCK_SIZE = 16
NO_WINDOW = 2**30
# Two slots follow a backend's `state_slots`:
EMPTY_STATE = -2  # zeros, with which a sequence starts
SPARE_STATE = -1  # takes what probes write


class AttentionShape(NamedTuple):
    """The heads of an attention layer."""

    heads: int
    kv_heads: int
    head_dim: int

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.heads // self.kv_heads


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
    can_undo_step: bool = True  # its last positions can be dropped, after a wrong draft
    can_split_prompt: bool = True  # a prompt in chunks gives what it gives whole
    causal: bool = True  # else tokens see later ones too, and a step must have its prompts whole
    # With LongRoPE, all keys of a sequence change once it has more tokens than this.
    short_context: int | None = None
    images: ImageLayout | None = None  # if their vectors take the place of tokens' embeddings
    # Recurrent layers keep a state for each sequence; see `states.StatePool`.
    state_layers: int = 0
    state_size: int = 0  # the float32 numbers of one layer
    state_slots: int = 0  # how many states the backend has room for
    # Layers that see no further than `window` have blocks of their own; see `windows.WindowPool`.
    window: int = 0
    window_blocks: int = 0  # one more follows them, which takes what probes and padding write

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
    def can_retry_step(self) -> bool:
        """After a failure. A step leaves the recurrent states that it reads as they were."""
        return self.can_undo_step or self.state_layers > 0

    @property
    def layer_count(self) -> int:
        return sum(len(group.layers) for group in self.groups)

    @property
    def shapes(self) -> list[AttentionShape]:
        """Each layer's."""
        by_layer = {layer: group.shape for group in self.groups for layer in group.layers}
        return [by_layer[layer] for layer in sorted(by_layer)]

    @property
    def windowed(self) -> list[bool]:
        """For each layer, whether it keeps its keys and values in the window blocks."""
        inside = {layer for g in self.groups if g.window <= self.window for layer in g.layers}
        return [layer in inside for layer in range(self.layer_count)]

    def longest_chunk(self, max_step_tokens: int) -> int:
        """A picture goes whole, even beyond a step's budget."""
        return max_step_tokens + (self.images.joint_tokens if self.images else 0)

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_size)

    def block_bytes(self, itemsize: int, head_alignment: int = 1) -> int:
        """Keys and values of one block, over all layers."""
        numbers = 0
        for layers, shape, _ in self.groups:
            head_dim = ceil_div(shape.head_dim, head_alignment) * head_alignment
            numbers += 2 * len(layers) * shape.kv_heads * head_dim
        return self.block_size * numbers * itemsize
