"""The shapes and types of a checkpoint's tensors, without downloading them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import huggingface_hub

from serve_app.errors import SetupError
from serve_app.weights.files import ModelFiles
from serve_app.weights.folder import FolderCheckpoint
from serve_app.weights.tensors import Header


def read_headers(files: ModelFiles, config: Mapping[str, Any]) -> Mapping[str, Header] | None:
    """None if the weights are not here, and the hub does not tell."""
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
