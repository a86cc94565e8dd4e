"""Checkpoints whose language model is one of our families, behind a vision tower.

The tower runs in transformers. Its vectors take the place of some tokens' embeddings.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from serve_app.engine.pictures import Arrays, ImageLayout
from serve_app.errors import UnsupportedError
from serve_app.models.ops import Family, Ops, T

Config = Mapping[str, Any]

_GEMMA4_TOKENS = 1120  # the most that its processor gives an image
_LLAMA_7B = {  # LLaVA 1.5 leaves out the sizes that transformers assumes for a Llama
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
}


@dataclass(frozen=True)
class WithImages:
    """A family whose prompts may hold images."""

    text: Family
    images: ImageLayout

    def forward(self, ops: Ops[T]) -> T:
        return self.text.forward(ops)

    def logits(self, ops: Ops[T], hidden: T) -> T:
        return self.text.logits(ops, hidden)


class Tower(NamedTuple):
    """One kind of vision model."""

    text_types: tuple[str, ...]  # its language model's `model_type`; the first is the default
    layout: Callable[[Config], ImageLayout]
    ties_by_default: bool = False

    def text_config(self, config: Config) -> Config:
        text = {"model_type": self.text_types[0], **config["text_config"]}
        if text["model_type"] not in self.text_types:
            raise UnsupportedError(f"it has no {text['model_type']!r} behind this vision tower")
        sizes = _LLAMA_7B if text["model_type"] == "llama" else {}
        tied = config.get("tie_word_embeddings", self.ties_by_default)
        return {**sizes, **text, "tie_word_embeddings": tied or text.get("tie_word_embeddings")}


def _llava(config: Config) -> ImageLayout:
    token = _image_token(config, 32000)
    vision = config["vision_config"]
    if vision.get("model_type") == "pixtral":
        return ImageLayout(token, partial(_split_by_size, vision.get("patch_size", 16)))
    return ImageLayout(token, _split_images)


def _mistral3(config: Config) -> ImageLayout:
    side = config["vision_config"].get("patch_size", 16) * config.get("spatial_merge_size", 2)
    return ImageLayout(_image_token(config, 10), partial(_split_by_size, side))


def _gemma3(config: Config) -> ImageLayout:
    tokens = config.get("mm_tokens_per_image", 256)
    return ImageLayout(_image_token(config, 262_144), _split_images, joint_tokens=tokens)


def _gemma4(config: Config) -> ImageLayout:
    side = (config.get("vision_config") or {}).get("pooling_kernel_size", 3)
    is_joint = config["text_config"].get("use_bidirectional_attention") == "vision"
    split = partial(_split_patches, side**2)
    return ImageLayout(_image_token(config, 258_880), split, _GEMMA4_TOKENS if is_joint else 0)


def _qwen3_5(config: Config) -> ImageLayout:
    side = config["vision_config"].get("spatial_merge_size", 2)

    def grid(arrays: Arrays) -> tuple[int, int]:
        [[_, rows, columns]] = arrays["image_grid_thw"] // side
        return rows, columns

    return ImageLayout(_image_token(config, 248_056), partial(_split_grids, side**2), grid=grid)


def _idefics3(config: Config) -> ImageLayout:
    return ImageLayout(_image_token(config, 128_257), _split_tiles)


TOWERS = {  # by `model_type`
    "llava": Tower(("llama", "mistral", "qwen2"), _llava),
    "mistral3": Tower(("mistral", "ministral3"), _mistral3, ties_by_default=True),
    "gemma3": Tower(("gemma3_text",), _gemma3, ties_by_default=True),
    "gemma4": Tower(("gemma4_text",), _gemma4, ties_by_default=True),
    "qwen3_5": Tower(("qwen3_5_text",), _qwen3_5),
    "qwen3_5_moe": Tower(("qwen3_5_moe_text",), _qwen3_5),
    "idefics3": Tower(("llama",), _idefics3),
}


def _image_token(config: Config, default: int) -> int:
    return int(config.get("image_token_id", config.get("image_token_index", default)))


def _split_images(arrays: Arrays, tokens: int) -> list[tuple[Arrays, int]]:
    """The pixels are [images, 3, height, width]."""
    pixels = arrays["pixel_values"]
    return [({"pixel_values": image[None]}, tokens // len(pixels)) for image in pixels]


def _split_tiles(arrays: Arrays, tokens: int) -> list[tuple[Arrays, int]]:
    """The pixels are [1, tiles of all images, 3, height, width]."""
    tiles = arrays["pixel_values"].shape[1]
    names = arrays.keys() & {"pixel_values", "pixel_attention_mask"}
    return [
        ({name: arrays[name][:, tile, None] for name in names}, tokens // tiles)
        for tile in range(tiles)
    ]


def _split_patches(pooled: int, arrays: Arrays, tokens: int) -> list[tuple[Arrays, int]]:
    """The pixels are [images, patches, values], and `pooled` patches make a token."""
    pictures: list[tuple[Arrays, int]] = []
    for patches, places in zip(arrays["pixel_values"], arrays["image_position_ids"], strict=True):
        own = {"pixel_values": patches[None], "image_position_ids": places[None]}
        pictures.append((own, (places != -1).all(1).sum() // pooled))  # the others are padding
    return pictures


def _split_grids(merged: int, arrays: Arrays, tokens: int) -> list[tuple[Arrays, int]]:
    """The pixels are [patches of all images, values], and `merged` patches make a token."""
    grids = arrays["image_grid_thw"]
    parts = np.split(arrays["pixel_values"], grids.prod(1).cumsum()[:-1])
    return [
        ({"pixel_values": patches, "image_grid_thw": grid[None]}, len(patches) // merged)
        for patches, grid in zip(parts, grids, strict=True)
    ]


def _split_by_size(side: int, arrays: Arrays, tokens: int) -> list[tuple[Arrays, int]]:
    """Images are padded to the largest, and have a token for each square of `side` pixels."""
    pictures: list[tuple[Arrays, int]] = []
    for image, size in zip(arrays["pixel_values"], arrays["image_sizes"], strict=True):
        height, width = size
        own = {"pixel_values": image[None, :, :height, :width], "image_sizes": size[None]}
        pictures.append((own, (height // side) * (width // side)))
    return pictures
