"""Checkpoints in transformers' layout."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from serve_app.weights.formats.base import LinearWeight
from serve_app.weights.formats.floats import Floats
from serve_app.weights.formats.registry import quantized_format, read_settings
from serve_app.weights.names import StoredNames
from serve_app.weights.tensors import Tensors


class FolderCheckpoint:
    """A `Checkpoint` that is a folder of config.json and safetensors or pickles."""

    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        settings = read_settings(folder, config)
        self._quantized_format = quantized_format(settings)
        self.path = folder
        self.config = config
        self.tensors = Tensors(folder, settings.get("model_file_base_name"))
        self.files = [*self.tensors.files, *sorted(folder.glob("*config.json"))]
        self.tensor_names = frozenset(self.tensors)
        self.quantized_modules = self._quantized_format.modules(self.tensors)
        self._modules = StoredNames(self.quantized_modules | Floats().modules(self.tensors))
        self._names = StoredNames(self.tensors)

    def has_module(self, module: str) -> bool:
        return self._modules.find(module) is not None

    def tensor(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        name = self._names.find(name) or name
        if name.endswith(".weight"):
            Floats().dtype(self.tensors, name)  # codes must not pass for the weights themselves
        return self.tensors.read(name, shape)

    def linear(self, module: str, outputs: int, inputs: int) -> LinearWeight:
        module = self._modules.find(module) or module
        format = self._quantized_format if module in self.quantized_modules else Floats()
        weight = format.read(self.tensors, module, outputs, inputs)
        if f"{module}.bias" not in self.tensors:
            return weight
        return replace(weight, bias=self.tensor(f"{module}.bias", (outputs,)))
