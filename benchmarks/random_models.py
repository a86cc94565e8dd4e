"""Checkpoints of real shapes with random weights, and engines for them on a GPU."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from serve_app.assemble import load_engine
from serve_app.description import describe_model
from serve_app.engine.config import EngineConfig
from serve_app.engine.core import Engine
from serve_app.planning.memory import stated_dtype
from serve_app.weights.files import read_json

_LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "tie_word_embeddings": False}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": _LLAMA | {
        "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
        "num_hidden_layers": 32, "vocab_size": 128256, "max_position_embeddings": 16384,
    },
    "llama-70b": _LLAMA | {
        "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64,
        "num_hidden_layers": 80, "vocab_size": 32000, "max_position_embeddings": 4096,
    },
    "bigcode-15b": {
        "model_type": "gpt_bigcode", "n_embd": 6144, "n_head": 48, "n_layer": 40,
        "vocab_size": 49153, "n_positions": 8192, "bos_token_id": 0, "eos_token_id": 0,
    },
    "llama-tiny": _LLAMA | {
        "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4,
        "num_key_value_heads": 2, "num_hidden_layers": 2, "vocab_size": 331,
        "max_position_embeddings": 256,
    },
    "bigcode-tiny": {
        "model_type": "gpt_bigcode", "n_embd": 128, "n_head": 4, "n_layer": 2, "n_inner": 128,
        "vocab_size": 331, "n_positions": 256, "bos_token_id": 0, "eos_token_id": 0,
    },
}  # fmt: skip
GROUP = 128


def gpu_engine(folder: Path, gpu_share: float = 1, **settings: Any) -> Engine:
    """Unless the settings say otherwise, it computes in the type that it was saved in."""
    settings.setdefault("dtype", stated_dtype(read_json(folder / "config.json")))
    config = EngineConfig(str(folder), device="cuda", gpu_share=gpu_share, **settings)
    return load_engine(describe_model(config))


def random_model(shape: str, dtype: torch.dtype, device: str, **changes: Any) -> Any:
    config = transformers.AutoConfig.for_model(**SHAPES[shape] | changes)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model.eval().requires_grad_(False)


def save_model(model: Any, folder: Path, four_bits: bool = False) -> None:
    """With `four_bits`, as act-order GPTQ; the model's weights then change to what that holds."""
    tensors = dict(model.named_parameters())
    for name, module in model.named_modules():
        if four_bits and isinstance(module, torch.nn.Linear) and name != "lm_head":
            parts = _make_gptq(tensors.pop(f"{name}.weight"))
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    model.config.save_pretrained(folder)
    save_file({name: t.cpu() for name, t in tensors.items()}, folder / "model.safetensors")
    if four_bits:
        settings = {"bits": 4, "group_size": GROUP, "desc_act": True}
        (folder / "quantize_config.json").write_text(json.dumps(settings))


def _make_gptq(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    (outputs, inputs), device = weight.shape, weight.device
    codes = torch.randint(1, 16, (inputs, outputs), dtype=torch.int32, device=device)
    # Modules that read one input get one order, as they do from the real tools.
    groups = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)).to(device) // GROUP
    scales = ((torch.rand(inputs // GROUP, outputs, device=device) + 1) / 300).half()
    weight.copy_(((codes - 8) * scales[groups].float()).T)
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=device)[:, None]
    return {
        "qweight": (codes.view(-1, 8, outputs) << shifts).sum(1, dtype=torch.int32),
        "qzeros": torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": scales,
        "g_idx": groups.int(),
    }
