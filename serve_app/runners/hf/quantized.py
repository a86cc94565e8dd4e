"""Building a transformers model from a quantized or GGUF checkpoint, a tensor at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig
from transformers.initialization import no_init_weights

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.packing import Packer
from serve_app.errors import SetupError
from serve_app.kernels.cpu.matrix import Matrix
from serve_app.runners.hf.shapes import linear_shape
from serve_app.weights.arrays import to_torch
from serve_app.weights.names import match_names


def load_quantized(
    context: LoadContext,
    auto_class: Any,
    config: Any,
    wrap: Callable[[Matrix, int, int], nn.Module],
) -> Any:
    """The other parameters are left on the CPU, in the type that they are stored in."""
    model = _skeleton(context, auto_class, config)
    checkpoint = context.checkpoint
    packer = Packer(context)
    quantized = set(checkpoint.quantized_modules)
    shapes = {name: shape for name, m in model.named_modules() if (shape := linear_shape(m))}
    names = match_names(quantized, shapes)
    if strays := quantized - set(names.values()):
        raise SetupError(f"{min(strays)} is quantized, but is no linear layer in transformers")
    for ours, theirs in names.items():
        outputs, inputs = shapes[ours]
        matrix = packer.pack([checkpoint.linear(theirs, outputs, inputs)])
        model.set_submodule(ours, wrap(matrix, outputs, inputs))

    state = model.state_dict(keep_vars=True)
    loaded = {
        ours: to_torch(checkpoint.tensor(theirs, tuple(state[ours].shape)))
        for ours, theirs in match_names(checkpoint.tensor_names, state).items()
    }
    # Tied names share one tensor: the last one's, the head's, as in auto-gptq.
    # And one parameter, or moving them to a GPU would make two copies.
    twins = {
        id(state[name]): nn.Parameter(t, False) if isinstance(state[name], nn.Parameter) else t
        for name, t in loaded.items()
    }
    loaded = {name: twins.get(id(tensor), tensor) for name, tensor in state.items()}
    for name, tensor in loaded.items():
        if tensor.is_meta:
            raise SetupError(f"the weights in {checkpoint.path} lack {name}")
    model.load_state_dict(loaded, assign=True)
    if (checkpoint.path / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.path)
    return model


def _skeleton(context: LoadContext, auto_class: Any, config: Any) -> Any:
    """Parameters take no memory, while buffers such as rotary frequencies are computed."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    vars(config).pop("quantization_config", None)
    trust = context.config.trust_remote_code
    with nn.modules.module.register_module_parameter_registration_hook(to_meta), no_init_weights():
        model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=trust)
    model.tie_weights()
    return model
