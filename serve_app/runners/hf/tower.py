"""A checkpoint's vision tower and its projector, as transformers' modules."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import nn
from transformers.initialization import no_init_weights

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.packing import Packer
from serve_app.backends.torch import devices
from serve_app.backends.torch.packing import from_matrix
from serve_app.backends.torch.transfer import raising_memory_error
from serve_app.engine.batch import NO_ADAPTER, Batch
from serve_app.engine.pictures import Picture
from serve_app.errors import SetupError, first_line
from serve_app.planning.memory import stated_dtype
from serve_app.runners.hf.linear import KernelLinear, UnpackingLinear
from serve_app.runners.hf.lora import AdapterHooks
from serve_app.weights.arrays import to_torch
from serve_app.weights.formats.base import Dense
from serve_app.weights.lora import Adapter
from serve_app.weights.names import match_names

_OTHER_PARTS = ("language_model", "text_model", "audio_tower", "embed_audio")


class VisionTower:
    """Encodes each picture when a step first reaches it, so one in the prefix cache never."""

    @raising_memory_error()
    def __init__(self, context: LoadContext) -> None:
        own_devices = devices.open_devices(context.config)
        self._device = own_devices.all[0]
        stated = stated_dtype(context.checkpoint.config)
        self._dtype = own_devices.compute_type(context.config, stated)
        self._model = _skeleton(context)
        self._pack_linear_layers(context)
        self._load_the_rest(context)
        if context.config.device == "cpu":
            torch.set_num_threads(1)  # its idle threads spin against ours
        self._hooks: dict[str, AdapterHooks] = {}  # by adapter
        # By sequence, the picture that it is partway through.
        self._unfinished: dict[int, tuple[Picture, NDArray[np.float32]]] = {}

    def add_adapters(self, adapters: Mapping[str, Adapter]) -> dict[str, Adapter]:
        """Take its own part of each, and return what is left for the language model."""
        modules = dict(self._model.named_modules())
        rests = {}
        for name, adapter in adapters.items():
            keys = set(match_names(adapter, modules).values())
            own = {key: pair for key, pair in adapter.items() if key in keys}
            self._hooks[name] = AdapterHooks(self._model, [own], self._dtype)
            rests[name] = {key: pair for key, pair in adapter.items() if key not in keys}
        return rests

    def keep_adapters(self, names: Collection[str]) -> None:
        for name in self._hooks.keys() - set(names):
            self._hooks.pop(name).remove()

    def with_vectors(self, batch: Batch, adapter_names: Sequence[str]) -> Batch:
        parts = []
        for picture, sequence, _, wanted in batch.pictures:
            sequence_id = int(batch.sequence_ids[sequence])
            kept, vectors = self._unfinished.pop(sequence_id, (None, None))
            if kept is not picture or vectors is None:
                index = batch.adapters[sequence]
                adapter = None if index == NO_ADAPTER else adapter_names[index]
                vectors = self._encode(picture, adapter)
            if picture.end > batch.lengths[sequence]:
                self._unfinished[sequence_id] = picture, vectors
            parts.append(vectors[wanted])
        tokens = batch.tokens.copy()
        tokens[batch.image_rows] = 0  # the placeholder may have no row in the embedding
        return replace(batch, tokens=tokens, image_vectors=np.concatenate(parts))

    def release(self, sequence_id: int) -> None:
        self._unfinished.pop(sequence_id, None)

    @torch.inference_mode()
    @raising_memory_error()
    def _encode(self, picture: Picture, adapter: str | None) -> NDArray[np.float32]:
        for name, hooks in self._hooks.items():
            hooks.rows = {0: slice(None)} if name == adapter else {}
        inputs = {name: self._moved(torch.tensor(array)) for name, array in picture.arrays.items()}
        [vectors] = self._model.get_image_features(**inputs, return_dict=True).pooler_output
        if len(vectors) != len(picture.positions):
            raise ValueError(f"{len(vectors)} image vectors for {len(picture.positions)} tokens")
        return np.asarray(vectors.float().cpu())

    def _pack_linear_layers(self, context: LoadContext) -> None:
        packer = Packer(context)
        # Exact types: a subclass may do more than multiply.
        for name, module in list(self._model.named_modules()):
            if type(module) is not nn.Linear:
                continue
            outputs, inputs = module.weight.shape
            weight = context.checkpoint.linear(name, outputs, inputs)
            if context.config.device == "cpu":
                packed = KernelLinear(packer.pack([weight]), outputs, inputs, context.team)
                self._model.set_submodule(name, packed)
            elif not isinstance(weight, Dense) or context.config.quantize != "none":
                codes = from_matrix(packer.pack([weight]), [outputs], inputs, self._dtype)
                self._model.set_submodule(name, UnpackingLinear(codes, self._dtype))

    def _load_the_rest(self, context: LoadContext) -> None:
        state = {
            name: self._moved(to_torch(context.checkpoint.tensor(name, tuple(tensor.shape))))
            for name, tensor in self._model.state_dict().items()
        }
        self._model.load_state_dict(state, assign=True)
        self._model.to(self._device).eval()

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)


def _skeleton(context: LoadContext) -> Any:
    """The model without its language model. Buffers are computed, and parameters take no memory."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    hook = nn.modules.module.register_module_parameter_registration_hook
    try:
        config = transformers.AutoConfig.from_pretrained(context.checkpoint.path)
        vars(config).pop("quantization_config", None)
        with hook(to_meta), no_init_weights():
            model = transformers.AutoModel.from_config(config, dtype=torch.float32)
    except Exception as error:  # transformers raises many kinds
        raise SetupError(
            f"transformers cannot build its vision tower: {first_line(error)}"
        ) from error
    for name in _OTHER_PARTS:
        if hasattr(model, name):
            delattr(model, name)
    return model
