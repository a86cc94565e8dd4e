import importlib.util
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from serve_app.cli import app
from serve_app.quantizing import command
from tests.support.models import (
    engine_for,
    llama_style_tokenizer,
    logits_in_chunks,
    relative_error,
    tiny_model,
)

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("auto_gptq"), reason="auto-gptq has no wheel for this Python"
)


@pytest.fixture
def quantize(tmp_path):
    (tmp_path / "text").write_text(topics["objects"][:3000])
    llama_style_tokenizer().save_pretrained(tmp_path / "model")

    def run(*options):
        paths = [tmp_path / "model", tmp_path / "out", "--calibration", tmp_path / "text"]
        return CliRunner().invoke(app, ["quantize", *map(str, paths), *options])

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "bits", "group"), [("llama", 4, 64), ("llama", 3, -1), ("gpt2", 8, 32)]
)
def test_the_checkpoint_is_auto_gptqs_and_beats_plain_rounding(
    family, bits, group, quantize, tmp_path
):
    model = tiny_model(tmp_path / "model", family, tie_word_embeddings=True)
    result = quantize("--bits", str(bits), "--group-size", str(group))
    assert re.search(r"Perplexity on held-out text: [\d.]+ before, [\d.]+ after", result.output)
    tokens = llama_style_tokenizer().encode(topics["objects"][4000:4100])[:100]
    original = model(torch.tensor([tokens])).logits[0].detach()

    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import Quantizer

    state, layers = load_file(tmp_path / "out/model.safetensors"), {}
    for name in [key.removesuffix(".qweight") for key in state if key.endswith(".qweight")]:
        own = {key.rpartition(".")[2]: t for key, t in state.items() if key.startswith(f"{name}.")}
        layers[name] = QuantLinear(
            bits, group, len(own["g_idx"]), own["scales"].shape[1], "bias" in own
        )
        layers[name].load_state_dict(own)
        weight = model.get_submodule(name).weight.data
        for part in (weight.T if family == "gpt2" else weight).split(
            group if group > 0 else 10**6, 1
        ):
            grid = Quantizer()
            grid.configure(bits, perchannel=True, sym=False)
            grid.find_params(part, weight=True)
            part.copy_(grid.quantize(part))
    rounded = model(torch.tensor([tokens])).logits[0].detach().numpy()
    for name, layer in layers.items():
        model.set_submodule(name, layer.float())
    theirs = model(torch.tensor([tokens])).logits[0].detach().numpy()

    assert len(layers) == {"llama": 14, "gpt2": 8}[family]
    assert (
        relative_error(logits_in_chunks(engine_for(tmp_path / "out").runner, tokens), theirs) < 0.03
    )
    assert np.linalg.norm(theirs - original.numpy()) < np.linalg.norm(rounded - original.numpy())


def test_a_failure_leaves_nothing_behind(quantize, tmp_path, monkeypatch):
    def full_disk(*args):
        raise OSError(28, "No space left on device")

    tiny_model(tmp_path / "model")
    monkeypatch.setattr(command, "save_file", full_disk)
    result = quantize()
    assert (result.exit_code, "No space left on device" in result.stderr) == (1, True)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "text"}


@pytest.mark.parametrize(
    ("file", "content", "options", "message"),
    [
        ("text", b"Too short.", [], "the calibration text has"),
        ("text", b"\x89PNG", [], "is not UTF-8 text"),
        ("out", b"mine", [], "exists already"),
        ("other", b"", ["--bits", "5"], "must be 2, 3, 4 or 8"),
    ],
)
def test_bad_input(file, content, options, message, quantize, tmp_path):
    tiny_model(tmp_path / "model")
    (tmp_path / file).write_bytes(content)
    result = quantize(*options)
    assert (result.exit_code, message in result.stderr.splitlines()[-1]) == (1, True)
