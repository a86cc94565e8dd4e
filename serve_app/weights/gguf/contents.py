"""All that the headers of a GGUF model's shards say, under transformers' names."""

import re
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
from gguf.constants import GGMLQuantizationType
from numpy.typing import NDArray

from serve_app.errors import SetupError
from serve_app.weights.gguf.architectures import OUTSIDE_LAYERS, architecture_of
from serve_app.weights.gguf.blocks import can_dequantize
from serve_app.weights.gguf.header import TensorInfo, read_header
from serve_app.weights.gguf.metadata import Metadata
from serve_app.weights.gguf.rope import ROPE_TENSORS
from serve_app.weights.gguf.sources import Shard

EMBEDDING = "model.embed_tokens.weight"

_IN_LAYER = re.compile(r"blk\.(\d{1,6})\.(.+)", re.ASCII)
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
        for needed in (EMBEDDING, f"model.layers.{self.layers - 1}.input_layernorm.weight"):
            if needed not in self.tensors:
                raise SetupError(f"its GGUF file lacks the tensor for {needed}")
        for kind in {tensor.info.type for tensor in self.tensors.values()}:
            if not can_dequantize(kind):
                raise SetupError(f"it has tensors of {kind.name}; use its Q4_K_M or Q8_0")

    @property
    def layers(self) -> int:
        """Without the last blocks of some files, which only guess further tokens."""
        return self.keys.size("block_count") - (self.keys.get("nextn_predict_layers", int) or 0)

    @property
    def vocabulary_size(self) -> int:
        return self.tensors[EMBEDDING].info.shape[0]

    def _add(self, name: str, tensor: StoredTensor) -> None:
        match = _IN_LAYER.fullmatch(name)
        if not match:
            ours = _translated(name, OUTSIDE_LAYERS)
        elif int(match[1]) < self.layers:
            own = _translated(match[2], self.architecture.layer_names)
            ours = own and f"model.layers.{int(match[1])}.{own}"
        elif int(match[1]) < self.keys.size("block_count"):
            return
        else:
            ours = None
        if not ours:
            raise SetupError(
                f"its tensor {name[:80]!r} is no part of a {self.architecture.model_type} as "
                "llama.cpp writes one; use such a GGUF file, or the model's safetensors"
            )
        parts = self._experts(name, ours, tensor) if "{}" in ours else {ours: tensor}
        if parts.keys() & self.tensors.keys():
            raise SetupError(f"it has {name} twice")
        self.tensors |= parts

    def _experts(self, name: str, ours: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
        """They lie one after the other, as an expert's gate and up do if they share a tensor."""
        count = self.keys.size("expert_count")
        kinds = [ours.replace("gate_up", kind) for kind in ("gate", "up") if "gate_up" in ours]
        kinds = kinds or [ours]
        info = tensor.info
        is_matrix = len(info.shape) == 3 and not info.shape[1] % len(kinds)
        is_bias = len(info.shape) == 2 and len(kinds) == 1
        if not (is_matrix or is_bias) or info.shape[0] != count:
            raise SetupError(f"its {name} is not of {count} experts")
        if len(self.tensors) + count > _MAX_TENSORS:
            raise SetupError(f"its experts have more than {_MAX_TENSORS} tensors")
        first = info._replace(shape=(info.shape[1] // len(kinds), *info.shape[2:]))
        names = (kind.format(expert) for expert in range(count) for kind in kinds)
        return {
            part: tensor._replace(info=first._replace(offset=info.offset + index * first.nbytes))
            for index, part in enumerate(names)
        }


def _translated(name: str, table: Mapping[str, str]) -> str | None:
    module, _, kind = name.rpartition(".")
    if name not in table and module in table and kind in ("weight", "bias"):
        return f"{table[module]}.{kind}"
    return table.get(name)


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
