"""Loading a transformers model for serving."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from serve_app.engine.transfer import raising_memory_error
from serve_app.errors import SetupError, first_line
from serve_app.kernels.cpu.matrix import BITS, Matrix
from serve_app.runners.gpu import devices
from serve_app.runners.gpu.checks import use_gptq_kernel
from serve_app.runners.gpu.placement import place_model
from serve_app.runners.hf.gptq import load_gptq
from serve_app.runners.hf.linear import KernelLinear, UnpackingLinear
from serve_app.runners.hf.lora import Adapters
from serve_app.runners.packing import Packer
from serve_app.runners.source import Source
from serve_app.weights.arrays import to_numpy


class TransformersRunner:
    """On a CPU the model computes in float32, with our kernels for its linear layers."""

    block_size = 16

    @raising_memory_error()
    def __init__(self, source: Source) -> None:
        transformers.utils.logging.disable_progress_bar()
        self.source, self.device = source, source.config.compute_device
        self.max_context, self.max_step_tokens = source.card.max_context, source.step_tokens
        self.gpus = None if self.device == "cpu" else devices.open_gpus(source.config)
        try:
            self.config = self.load_config(source.folder)
            self.check_config()
            home = self.gpus.devices[0] if self.gpus else "cpu"
            self.like = torch.empty(0, dtype=self._compute_type(), device=home)
            self.model = self.load_model(source.folder).eval().requires_grad_(False)
        except SetupError:
            raise
        except Exception as error:  # transformers raises many kinds
            raise SetupError(f"transformers cannot load it: {_explain(error)}") from error
        self._pack_linear_layers()
        self._move_the_rest()
        self.adapters = Adapters(self.model, source.adapters, self.like)

    def load_config(self, folder: Path) -> Any:
        """The model's transformers config. A subclass may override this."""
        trust = self.source.config.trust_remote_code
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)

    def load_model(self, folder: Path) -> Any:
        """The transformers model for `self.config`, on the CPU. A subclass may override this."""
        auto_class = transformers.AutoModelForCausalLM
        if hasattr(self.config, "vision_config"):
            auto_class = transformers.AutoModelForImageTextToText
        elif self.config.is_encoder_decoder:
            auto_class = transformers.AutoModelForSeq2SeqLM
        if self.source.gptq:
            return load_gptq(self.source, auto_class, self.config, self._wrap)
        model, report = auto_class.from_pretrained(
            folder,
            config=self.config,
            dtype=self.source.config.dtype,
            trust_remote_code=self.source.config.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported
        )
        # transformers would fill these with random numbers.
        if report["missing_keys"]:
            raise SetupError(f"the weights in {folder} lack {min(report['missing_keys'])}")
        for name, found, wanted in report["mismatched_keys"]:
            raise SetupError(
                f"{name} has shape {list(found)}, but config.json implies {list(wanted)}"
            )
        return model

    def check_config(self) -> None:
        """Raise UnsupportedError if `self.config` shows that this runner cannot serve the model."""

    def _compute_type(self) -> torch.dtype:
        if not self.gpus:
            return torch.float32
        asked = self.source.config.dtype
        dtype: torch.dtype = (
            self.config.dtype or torch.float16 if asked == "auto" else getattr(torch, asked)
        )
        return torch.float16 if dtype == torch.bfloat16 and not self.gpus.has_bfloat16 else dtype

    def _wrap(self, matrix: Matrix, outputs: int, inputs: int) -> nn.Module:
        if self.device == "cpu":
            return KernelLinear(matrix, outputs, inputs, self.source.team)
        return UnpackingLinear(matrix, outputs, inputs, self.like)

    def _pack_linear_layers(self) -> None:
        if self.device != "cpu" and self.source.config.quantize == "none":
            return
        packer, head = Packer(self.source), self.model.get_output_embeddings()
        # Exact types: a subclass may do more than multiply. Names, so that old weights are freed.
        for name in [n for n, m in self.model.named_modules() if type(m) in (nn.Linear, Conv1D)]:
            module = self.model.get_submodule(name)
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            matrix = packer.pack(to_numpy(weight), outer=module is head)
            if module.bias is not None:
                matrix.bias[: len(weight)] = to_numpy(module.bias)
            if self.device == "cpu" or matrix.format in BITS:
                self.model.set_submodule(name, self._wrap(matrix, *weight.shape))

    def _move_the_rest(self) -> None:
        for module in self.model.modules():
            if (
                self.device == "cpu"
                and type(module) is nn.Embedding
                and module.weight.numel() > 1 << 23
            ):
                module.register_forward_hook(lambda _module, _args, out: out.float())
                continue  # too large to widen
            for parameter in module.parameters(recurse=False):
                if parameter.is_floating_point():
                    parameter.data = parameter.data.to(self.like.dtype)
        if self.gpus:
            place_model(self.model, self.gpus, self.source.config.gpu_split)
            if self.gpus.has_triton:
                use_gptq_kernel(self.model)
        else:
            # torch's idle threads spin against ours, so it gets them only for work such as experts.
            experts = any(p.dim() == 3 and p.numel() > 1 << 20 for p in self.model.parameters())
            torch.set_num_threads(self.source.team.size if experts else 1)


def _explain(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it has code of its own; if you trust that, set 'trust_remote_code: true'"
    return first_line(error)


def rotary_depends_on_length(config: Any) -> bool:
    """Then a token's result changes with how much of its sequence is given at once."""
    return any(
        kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")
    )
