"""Loading a transformers model for serving."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.packing import Packer
from serve_app.backends.cpu.sampler import CpuSampler
from serve_app.backends.torch import devices
from serve_app.backends.torch.packing import from_matrix
from serve_app.backends.torch.product_checks import use_product_kernels
from serve_app.backends.torch.sampler import TorchSampler
from serve_app.backends.torch.transfer import raising_memory_error
from serve_app.engine.sampling import Sampler
from serve_app.errors import SetupError, first_line
from serve_app.kernels.cpu.matrix import Matrix
from serve_app.runners.base import BaseRunner
from serve_app.runners.hf.linear import KernelLinear, UnpackingLinear
from serve_app.runners.hf.lora import AdapterHooks
from serve_app.runners.hf.placement import place_model
from serve_app.runners.hf.quantized import load_quantized
from serve_app.weights.arrays import to_numpy
from serve_app.weights.folder import FolderCheckpoint
from serve_app.weights.formats.base import Dense

_LARGEST_WIDENED_EMBEDDING = 1 << 23  # numbers


class TransformersRunner(BaseRunner):
    """A runner's part that loads a transformers model, and gives it our linear layers.

    On a CPU the model computes in float32.
    """

    unused_weights: tuple[str, ...] = ()  # the starts of names that a checkpoint may lack

    @raising_memory_error()
    def __init__(self, context: LoadContext) -> None:
        super().__init__(context)
        transformers.utils.logging.disable_progress_bar()
        self.devices = devices.open_devices(context.config)
        self.fast_paths = self.devices.fast_paths
        on_cpu = self.device == "cpu"
        self.sampler: Sampler = CpuSampler(context.team) if on_cpu else TorchSampler(self.devices)
        folder = context.checkpoint.path
        try:
            self.config = self.load_config(folder)
            self.check_config()
            stated = str(getattr(self.config, "dtype", None) or "float16").removeprefix("torch.")
            self.dtype = self.devices.compute_type(context.config, stated)
            self.model = self.load_model(folder).eval().requires_grad_(False)
        except SetupError:
            raise
        except Exception as error:  # transformers raises many kinds
            raise SetupError(f"transformers cannot load it: {_explain(error)}") from error
        self._pack_linear_layers()
        self._move_the_rest()
        self.adapters = AdapterHooks(self.model, list(context.adapters.values()), self.dtype)

    @property
    def is_exact(self) -> bool:
        """Whether two ways to compute a token should agree to float32's precision."""
        return self.dtype == torch.float32 and not self.context.rounds_activations

    def load_config(self, folder: Path) -> Any:
        """The model's transformers config. A subclass may override this."""
        trust = self.context.config.trust_remote_code
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)

    def auto_class(self) -> Any:
        if hasattr(self.config, "vision_config"):
            return transformers.AutoModelForImageTextToText
        if self.config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        return transformers.AutoModelForCausalLM

    def load_model(self, folder: Path) -> Any:
        """The transformers model for `self.config`, on the CPU. A subclass may override this."""
        auto_class = self.auto_class()
        checkpoint = self.context.checkpoint
        if checkpoint.quantized_modules or not isinstance(checkpoint, FolderCheckpoint):
            return load_quantized(self.context, auto_class, self.config, self._wrap)
        model, report = auto_class.from_pretrained(
            folder,
            config=self.config,
            dtype=self.context.config.dtype,
            trust_remote_code=self.context.config.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported
        )
        # transformers would fill these with random numbers.
        missing = [key for key in report["missing_keys"] if not key.startswith(self.unused_weights)]
        if missing:
            raise SetupError(f"the weights in {folder} lack {min(missing)}")
        for name, found, wanted in report["mismatched_keys"]:
            raise SetupError(
                f"{name} has shape {list(found)}, but config.json implies {list(wanted)}"
            )
        return model

    def check_config(self) -> None:
        """Raise UnsupportedError if `self.config` shows that this runner cannot serve the model."""

    def _wrap(self, matrix: Matrix, outputs: int, inputs: int) -> nn.Module:
        if self.device == "cpu":
            return KernelLinear(matrix, outputs, inputs, self.context.team)
        return UnpackingLinear(from_matrix(matrix, [outputs], inputs, self.dtype), self.dtype)

    def _pack_linear_layers(self) -> None:
        if self.device != "cpu" and self.context.config.quantize == "none":
            return
        packer = Packer(self.context)
        head = self.model.get_output_embeddings()
        # Exact types: a subclass may do more than multiply. Names, so that old weights are freed.
        for name in [n for n, m in self.model.named_modules() if type(m) in (nn.Linear, Conv1D)]:
            module = self.model.get_submodule(name)
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            bias = None if module.bias is None else to_numpy(module.bias)
            matrix = packer.pack([Dense.of(to_numpy(weight), bias)], is_table=module is head)
            self.model.set_submodule(name, self._wrap(matrix, *weight.shape))

    def _move_the_rest(self) -> None:
        on_cpu = self.device == "cpu"
        for module in self.model.modules():
            is_embedding = type(module) is nn.Embedding
            is_large = is_embedding and module.weight.numel() > _LARGEST_WIDENED_EMBEDDING
            if is_large and on_cpu:
                module.register_forward_hook(lambda _module, _args, out: out.float())
            for parameter in module.parameters(recurse=False):
                keeps_type = not parameter.is_floating_point() or (is_large and on_cpu)
                dtype = parameter.dtype if keeps_type else self.dtype
                # A copy lets go of the mapped file, in which the packed layers' originals are too.
                parameter.data = parameter.data.to(dtype, copy=on_cpu)
        if not on_cpu:
            place_model(self.model, self.devices, self.context.config.gpu_split)
            use_product_kernels(self.model, self.devices)
        else:
            # torch's idle threads spin against ours, so it gets them only for work such as experts.
            experts = any(p.dim() == 3 and p.numel() > 1 << 20 for p in self.model.parameters())
            torch.set_num_threads(self.context.team.size if experts else 1)


def _explain(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it has code of its own; if you trust that, set 'trust_remote_code: true'"
    return first_line(error)


def rotary_depends_on_length(config: Any) -> bool:
    """Then a token's result changes with how much of its sequence is given at once."""
    return any(
        kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")
    )
