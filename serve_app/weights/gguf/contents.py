"""All that the headers of a GGUF model's shards say, under transformers' names."""

import re
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np
from gguf.constants import GGMLQuantizationType
from numpy.typing import NDArray

from serve_app.errors import SetupError
from serve_app.weights.gguf.architectures import MODULES, architecture_of
from serve_app.weights.gguf.blocks import can_dequantize
from serve_app.weights.gguf.header import TensorInfo, read_header
from serve_app.weights.gguf.metadata import Metadata
from serve_app.weights.gguf.rope import ROPE_TENSORS
from serve_app.weights.gguf.sources import Shard

_NAME = re.compile(r"(?:blk\.(\d{1,6})\.)?(\w+)\.(weight|bias)", re.ASCII)
_MAX_ROPE_FACTORS = 1 << 12
_MAX_TENSORS = 1 << 18  # with each expert's counted


class StoredTensor(NamedTuple):
    """A tensor, or one expert's part of one."""

    shard: int
    info: TensorInfo


class Contents:
    """Reads the headers, and refuses a model of which any tensor would go unused."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.rope_factors: dict[str, NDArray[np.float32]] = {}
        self.tensors: dict[str, StoredTensor] = {}
        for index, shard in enumerate(shards):
            with shard.open() as file:
                header = read_header(file, shard.size, shard.name)
                metadata = Metadata(header.metadata)
                _check_split(metadata, shard.name, index, len(shards))
                if index == 0:
                    self.metadata = metadata
                    self.architecture, self.keys = architecture_of(metadata)
                for name, info in header.tensors.items():
                    if name in ROPE_TENSORS:
                        self.rope_factors[name] = _read_factors(file, name, info)
                    else:
                        self._add(name, StoredTensor(index, info))
        for kind in {tensor.info.type for tensor in self.tensors.values()}:
            if not can_dequantize(kind):
                raise SetupError(f"it has tensors of {kind.name}; use its Q4_K_M or Q8_0")

    def _add(self, name: str, tensor: StoredTensor) -> None:
        ours = self._our_name(name)
        info = tensor.info
        parts = {ours: tensor}
        if "{}" in ours:
            experts = self.keys.size("expert_count")
            if len(info.shape) < 2 or info.shape[0] != experts:
                raise SetupError(f"its {name} is not of {experts} experts")
            if len(self.tensors) + experts > _MAX_TENSORS:
                raise SetupError(f"its experts have more than {_MAX_TENSORS} tensors")
            first = info._replace(shape=info.shape[1:])
            parts = {
                ours.format(expert): tensor._replace(
                    info=first._replace(offset=info.offset + expert * first.nbytes)
                )
                for expert in range(experts)
            }
        if parts.keys() & self.tensors.keys():
            raise SetupError(f"it has {name} twice")
        self.tensors |= parts

    def _our_name(self, name: str) -> str:
        match = _NAME.fullmatch(name)
        layer, module, kind = match.groups() if match else (None, None, None)
        if layer is None and module in MODULES:
            return f"{MODULES[module]}.{kind}"
        modules = self.architecture.layer_modules
        if layer is None or module not in modules or int(layer) >= self.keys.size("block_count"):
            raise SetupError(
                f"its tensor {name[:80]!r} is no part of a {self.architecture.model_type} as "
                "llama.cpp writes one; use such a GGUF file, or the model's safetensors"
            )
        ours = f"model.layers.{int(layer)}.{modules[module]}"
        return ours if module == "attn_sinks" else f"{ours}.{kind}"


def _check_split(metadata: Metadata, name: str, index: int, count: int) -> None:
    stated_index = metadata.get("split.no", int) or 0
    stated_count = metadata.get("split.count", int) or 1
    if (stated_index, stated_count) != (index, count):
        raise SetupError(
            f"{name} is shard {stated_index + 1} of {stated_count}, but its name makes it "
            f"{index + 1} of {count}; shards are named NAME-00001-of-{stated_count:05}.gguf"
        )


def _read_factors(file: IO[bytes], name: str, info: TensorInfo) -> NDArray[np.float32]:
    if info.type != GGMLQuantizationType.F32 or info.nbytes > 4 * _MAX_ROPE_FACTORS:
        raise SetupError(f"its {name} is not a short list of float32")
    file.seek(info.offset)
    return np.frombuffer(file.read(info.nbytes), np.float32)
