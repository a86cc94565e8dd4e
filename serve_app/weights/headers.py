"""The shapes of a checkpoint's tensors and the bits that they load as, with no download."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import huggingface_hub

from serve_app.errors import SetupError
from serve_app.weights.files import ModelFiles
from serve_app.weights.folder import FolderCheckpoint
from serve_app.weights.formats.base import BlockType
from serve_app.weights.gguf.blocks import decoder_of
from serve_app.weights.gguf.checkpoint import FLOATS
from serve_app.weights.gguf.files import GgufFiles
from serve_app.weights.gguf.settings import EMBEDDING
from serve_app.weights.tensors import Header

_LOADED_BITS: dict[BlockType, tuple[float, float]] = {  # with the scales: on a CPU, and on a GPU
    "INT8": (8.75, 8.75),
    "INT4": (4.75, 4.75),
    "INT5": (5.75, 8.75),
    "Q4_K": (4.625, 6.25),
    "Q5_K": (5.625, 10.25),
    "Q6_K": (6.5625, 10.5),
    "MXFP4": (4.25, 9.25),
}


def read_headers(
    files: ModelFiles, config: Mapping[str, Any], on_gpu: bool = False
) -> Mapping[str, Header] | None:
    """None if the weights are not here, and the hub does not tell."""
    if isinstance(files, GgufFiles):
        return _gguf_headers(files, on_gpu)
    stored = _stored_headers(files, config)
    return stored and _with_mxfp4_loaded(stored, on_gpu)


def _stored_headers(files: ModelFiles, config: Mapping[str, Any]) -> Mapping[str, Header] | None:
    try:
        return FolderCheckpoint(files.folder(), config).tensors.headers
    except SetupError:
        if files.commit is None:
            raise
    with suppress(Exception):  # the hub raises many kinds, and none makes the config wrong
        found = huggingface_hub.get_safetensors_metadata(files.source, revision=files.commit)
        return {
            name: Header.of_safetensors(info.shape, info.dtype)
            for file in found.files_metadata.values()
            for name, info in file.tensors.items()
        }
    return None


def _with_mxfp4_loaded(stored: Mapping[str, Header], on_gpu: bool) -> dict[str, Header]:
    headers = dict(stored)
    for name, header in stored.items():
        if name.endswith("_proj_blocks"):
            headers[name] = Header((header.size, 2), _LOADED_BITS["MXFP4"][on_gpu], None)
            headers.pop(f"{name.removesuffix('blocks')}scales", None)
    return headers


def _gguf_headers(files: GgufFiles, on_gpu: bool) -> dict[str, Header]:
    headers = {}
    for name, (_, info) in files.contents().tensors.items():
        if dtype := FLOATS.get(info.type):
            headers[name] = Header(info.shape, 8 * dtype.itemsize, dtype)
        elif on_gpu and name == EMBEDDING:
            headers[name] = Header.of_safetensors(info.shape, "BF16")
        else:
            bits = _LOADED_BITS[decoder_of(info.type).number_type][on_gpu]
            headers[name] = Header(info.shape, bits, None)
    return headers
