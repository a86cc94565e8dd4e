"""The shapes of a checkpoint's tensors and the bits that they load as, with no download."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import huggingface_hub

from serve_app.errors import SetupError
from serve_app.weights.files import ModelFiles
from serve_app.weights.folder import FolderCheckpoint
from serve_app.weights.formats.base import LOADED_BITS
from serve_app.weights.gguf.files import GgufFiles
from serve_app.weights.tensors import Header


def read_headers(
    files: ModelFiles, config: Mapping[str, Any], on_gpu: bool = False
) -> Mapping[str, Header] | None:
    """None if the weights are not here, and the hub does not tell."""
    if isinstance(files, GgufFiles):
        from serve_app.weights.gguf.checkpoint import loaded_headers

        return loaded_headers(files, on_gpu)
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
            headers[name] = Header((header.size, 2), LOADED_BITS["MXFP4"][on_gpu], None)
            headers.pop(f"{name.removesuffix('blocks')}scales", None)
    return headers
