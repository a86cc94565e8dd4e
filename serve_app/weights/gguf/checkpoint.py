"""GGUF files as a `Checkpoint`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from gguf import quants
from gguf.constants import GGMLQuantizationType as Type
from numpy.typing import NDArray

from serve_app.errors import SetupError, first_line
from serve_app.weights.formats.base import LOADED_BITS, BlockQuantized, Blocks, Dense, LinearWeight
from serve_app.weights.gguf import blocks
from serve_app.weights.gguf.contents import EMBEDDING, Contents
from serve_app.weights.gguf.conversions import Conversions
from serve_app.weights.gguf.files import GgufFiles
from serve_app.weights.tensors import Header

_TABLES = (EMBEDDING, "model.embed_tokens_per_layer.weight")  # a GPU needs these as floats
_FLOATS = {
    Type.F32: np.dtype(np.float32),
    Type.F16: np.dtype(np.float16),
    Type.BF16: np.dtype(ml_dtypes.bfloat16),
}


class GgufCheckpoint:
    """Gives each tensor as it was before llama.cpp's converter renamed and changed it."""

    def __init__(self, files: GgufFiles, config: Mapping[str, Any]) -> None:
        self.path = files.weights_folder()
        self.files = files.paths
        self.config = config
        contents = Contents(files.shards())
        self._conversions = Conversions(contents.architecture, config)
        self._tensors = contents.tensors
        self.tensor_names = frozenset(self._tensors)
        self.quantized_modules = {
            name.removesuffix(".weight")
            for name, tensor in self._tensors.items()
            if tensor.info.type not in _FLOATS and name not in _TABLES
        }

    def has_module(self, module: str) -> bool:
        return f"{module}.weight" in self._tensors

    def tensor(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        self._check_shape(name, shape)
        values = self._floats(name, slice(None)).reshape(shape)
        # A vector is stored as one row, so its numbers have not been put in order yet.
        if len(shape) == 1 and (order := self._conversions.row_order(name, *shape)) is not None:
            values = values[order]
        return self._conversions.original_values(name, values)

    def linear(self, module: str, outputs: int, inputs: int) -> LinearWeight:
        name = f"{module}.weight"
        self._check_shape(name, (outputs, inputs))
        has_bias = f"{module}.bias" in self._tensors
        bias = self.tensor(f"{module}.bias", (outputs,)) if has_bias else None
        kind = self._tensors[name].info.type
        dtype = _FLOATS.get(kind, _FLOATS[Type.F32])
        floats = Dense(outputs, inputs, dtype, lambda rows: self._floats(name, rows), bias)
        if kind in _FLOATS:
            return floats

        def read_blocks(rows: slice) -> Blocks:
            return blocks.decode(self._bytes(name, rows), kind)

        # Columns cannot leave their blocks, so the inputs are brought to them.
        columns = self._conversions.column_order(name, inputs)
        order = None if columns is None else np.argsort(columns).astype(np.int32)
        number_type, group, _ = blocks.decoder_of(kind)
        packed = BlockQuantized(outputs, inputs, number_type, group, read_blocks, bias, order)
        return replace(floats, packed=packed) if name in _TABLES else packed

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._tensors:
            raise SetupError(f"{self.files[0]} lacks the tensor for {name}")
        found = self._tensors[name].info.shape
        if [n for n in found if n != 1] != [n for n in shape if n != 1]:  # files leave those out
            raise SetupError(
                f"{name} in {self.files[0]} has shape {list(found)}, but its header's settings "
                f"imply {list(shape)}"
            )

    def _floats(self, name: str, rows: slice) -> NDArray[Any]:
        kind = self._tensors[name].info.type
        stored = self._bytes(name, rows)
        values = stored.view(_FLOATS[kind]) if kind in _FLOATS else quants.dequantize(stored, kind)
        columns = self._conversions.column_order(name, values.shape[1])
        return values if columns is None else values.take(columns, 1)

    def _bytes(self, name: str, rows: slice) -> NDArray[np.uint8]:
        """[rows, a row's bytes]"""
        shard, info = self._tensors[name]
        path = self.files[shard]
        count = math.prod(info.shape[:-1])
        try:
            # Mapped for each read, since its pages count as ours until it is closed.
            mapped = np.memmap(path, np.uint8, "r", info.offset, (count, info.row_bytes))
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read {path}: {first_line(error)}") from None
        order = self._conversions.row_order(name, count) if count > 1 else None
        return np.array(mapped[rows if order is None else order[rows]])


def loaded_headers(files: GgufFiles, on_gpu: bool) -> dict[str, Header]:
    """Each tensor's shape, and the bits that it takes once it is loaded."""
    headers = {}
    for name, (_, info) in Contents(files.shards()).tensors.items():
        if dtype := _FLOATS.get(info.type):
            headers[name] = Header(info.shape, 8 * dtype.itemsize, dtype)
        elif on_gpu and name in _TABLES:
            headers[name] = Header.of_safetensors(info.shape, "BF16")
        else:
            bits = LOADED_BITS[blocks.decoder_of(info.type).number_type][on_gpu]
            headers[name] = Header(info.shape, bits, None)
    return headers
