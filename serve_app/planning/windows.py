"""Dividing a KV cache's memory between layers with a sliding window and those that see all."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from serve_app.engine.cache_spec import CacheSpec

_KEPT_WINDOWS = 16  # beside those of a full batch: each lets one cached prefix be reused


class LayerBytes(NamedTuple):
    """What one block of one layer takes, and where."""

    device: Hashable
    size: int


def share_with_windows(
    spec: CacheSpec,
    blocks: int,  # that fit, if each has all layers
    layers: Sequence[LayerBytes],
    max_context: int,
    max_batch: int,
    max_step_tokens: int,
) -> tuple[CacheSpec, int]:
    """The spec with its window blocks, and how many blocks the other layers then have.

    Windowed layers get a window for each sequence. But they leave the others room for one whole
    context, if that is at most half of the memory.
    """
    window = max((group.window for group in spec.groups if group.window < max_context), default=0)
    one_window = spec.blocks_for(window) + 1  # its ends lie anywhere in their blocks
    one_chunk = spec.blocks_for(spec.longest_chunk(max_step_tokens))
    if not window or blocks < one_window + one_chunk:
        return spec, blocks
    spec = replace(spec, window=window)
    windowed_bytes: Counter[Hashable] = Counter()
    other_bytes: Counter[Hashable] = Counter()
    for layer, is_windowed in zip(layers, spec.windowed, strict=True):
        (windowed_bytes if is_windowed else other_bytes)[layer.device] += layer.size
    one_context = spec.blocks_for(max_context)
    if not other_bytes:  # then their blocks take no memory, and only name prefixes
        return replace(spec, window_blocks=blocks), max(blocks, max_batch * one_context)
    memory = {device: blocks * size for device, size in (windowed_bytes + other_bytes).items()}

    def fitting(sizes: Counter[Hashable], rivals: Counter[Hashable], rival_blocks: int) -> int:
        return min((memory[d] - rival_blocks * rivals[d]) // size for d, size in sizes.items())

    others_least = max(blocks, min(one_context, fitting(other_bytes, windowed_bytes, 0) // 2))
    wanted = (max_batch + _KEPT_WINDOWS) * one_window + one_chunk
    affordable = fitting(windowed_bytes, other_bytes, others_least)
    window_blocks = max(one_window + one_chunk, min(wanted, affordable, blocks))
    other_blocks = fitting(other_bytes, windowed_bytes, window_blocks)
    return replace(spec, window_blocks=window_blocks), other_blocks
