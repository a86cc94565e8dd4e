"""Changing the torch backend's adapters between two steps."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from serve_app.backends.context import LoadContext
from serve_app.backends.reading import merge_adapter
from serve_app.backends.torch.backend import TorchBackend
from serve_app.backends.torch.transfer import raising_memory_error
from serve_app.models.graph import Graph
from serve_app.planning.memory import stated_dtype
from serve_app.weights.lora import Adapter


class AdaptableTorchBackend(TorchBackend):
    """Its CUDA graphs stay valid, since a step with an adapter replays none."""

    @torch.inference_mode()
    @raising_memory_error()
    def set_adapters(self, adapters: Sequence[Adapter], graph: Graph, context: LoadContext) -> None:
        dtype = self.devices.compute_type(context.config, stated_dtype(context.checkpoint.config))
        lora = {}
        for linear in self.weights.linears:
            *starts, outputs = accumulate(linear.modules.values(), initial=0)
            first_outputs = dict(zip(linear.modules, starts, strict=True))
            device = self.weights.device_of(linear.name)
            for index, adapter in enumerate(adapters):
                if pair := merge_adapter(adapter, first_outputs, outputs):
                    lora[linear, index] = [torch.tensor(m.T).to(device, dtype) for m in pair]
        self.weights.lora = lora
