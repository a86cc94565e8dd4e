"""The checkpoints in ../shared/formats, which real tools quantized, and copies to change."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import engine_for, gptq_expected, logits_in_chunks, relative_error

FOLDER = Path(__file__).parents[3] / "shared" / "formats"
# Of the logits' relative error. A CPU rounds activations, the embedding and the head to 8 bits.
BOUNDS = {"fused": 0.03, "paged": 0.03, "fused-gpu": 1e-5}


def shared(name):
    if not FOLDER.exists():
        pytest.skip(f"there is no {FOLDER}")
    return FOLDER / name


def check_logits(folder, runner):
    tokens, want = gptq_expected(folder)
    got = logits_in_chunks(engine_for(folder, runner=runner).runner, tokens)
    assert relative_error(got, want) < BOUNDS[runner]


class Copy:
    """One of them to change. `save` writes its `tensors` and its `settings`."""

    def __init__(self, name, parent):
        self.folder = parent / "copy"
        self.folder.mkdir()
        for path in shared(name).iterdir():
            shutil.copyfile(path, self.folder / path.name)
        self.tensors = load_file(shared(name) / "model.safetensors")
        self.config = json.loads((self.folder / "config.json").read_text())
        self.settings = self.config["quantization_config"]

    def modules(self, suffix):
        return [name.removesuffix(suffix) for name in self.tensors if name.endswith(suffix)]

    def expect(self, floats):
        """Have transformers compute the logits anew, with these in place of the quantized."""
        settings = {k: v for k, v in self.config.items() if k != "quantization_config"}
        config = transformers.AutoConfig.for_model(**settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model.load_state_dict({name: (self.tensors | floats)[name] for name in model.state_dict()})
        ids = load_file(self.folder / "expected.safetensors")["input_ids"].clone()
        expected = {"input_ids": ids, "logits": model.eval()(ids).logits.detach()}
        save_file(expected, self.folder / "expected.safetensors")

    def save(self):
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        save_file(tensors, self.folder / "model.safetensors")
        (self.folder / "config.json").write_text(json.dumps(self.config))
        return self.folder
