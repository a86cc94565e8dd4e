import json
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from serve_app import assemble
from serve_app.app import describe_all
from serve_app.errors import SetupError
from serve_app.weights import hub
from tests.support.models import (
    engine_for,
    finish,
    greedy_reference,
    job,
    logits_in_chunks,
    relative_error,
    tiny_model,
)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def widen(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": 128}))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", truncate, "model.safetensors is damaged"),
        ("model.safetensors", lambda path: path.unlink(), "has no model.safetensors"),
        ("config.json", truncate, "cannot read"),
        ("config.json", widen, "but config.json implies"),
    ],
)
@pytest.mark.parametrize("runner", ["auto", "fused-gpu", "paged"])
def test_a_damaged_checkpoint_is_named(runner, name, damage, message, tmp_path):
    tiny_model(tmp_path, num_hidden_layers=1)
    damage(tmp_path / name)
    with pytest.raises(SetupError, match=re.escape(message)):
        engine_for(tmp_path, runner=runner)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_pickles_load_but_never_run(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_model(tmp_path, family)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), "pytorch_model.bin")
    [progress] = finish(engine_for(tmp_path), job([5, 6], max_tokens=5))
    assert progress.tokens == greedy_reference(model, [5, 6], 5)
    torch.save({"weight": Trap()}, "pytorch_model.bin")
    with pytest.raises(SetupError, match="holds more than tensors"):
        engine_for(tmp_path)
    assert not Path("sprung").exists()


def test_a_model_too_big_for_memory(tmp_path, monkeypatch):
    tiny_model(tmp_path)
    monkeypatch.setattr(assemble, "available_memory", lambda: 200_000)
    with pytest.raises(SetupError, match=r"its weights need .* GiB.*try 'quantize: int4'"):
        engine_for(tmp_path)
    assert engine_for(tmp_path, quantize="int4").runner.name == "fused"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("GatedRepoError", "is gated: accept its terms"),
        ("RevisionNotFoundError", "has no revision 'v9'"),
    ],
)
def test_the_hubs_refusals(error, message, monkeypatch):
    def refuse(*args, **options):
        raise getattr(hub.errors, error)("no", response=Mock(headers={}))

    monkeypatch.setattr(hub.huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(SetupError, match=message):
        describe_all({"models": [{"source": "a/b", "revision": "v9"}]})


REMOTE_CODE = """
import transformers
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_if_trusted(tmp_path):
    model = tiny_model(tmp_path)
    (tmp_path / "own.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(SetupError, match="set 'trust_remote_code: true'"):
        engine_for(tmp_path)
    [progress] = finish(engine_for(tmp_path, trust_remote_code=True), job([5, 6], max_tokens=5))
    assert progress.tokens == greedy_reference(model, [5, 6], 5)


@pytest.mark.parametrize("runner", ["fused", "fused-gpu", "paged"])
def test_dtype_rounds_the_weights(runner, tmp_path):
    model = tiny_model(tmp_path)
    for name, parameter in model.named_parameters():
        if runner == "paged" or "norm" not in name:
            parameter.data = parameter.data.bfloat16().float()
    got = logits_in_chunks(engine_for(tmp_path, runner=runner, dtype="bfloat16").runner, [5, 6, 7])
    assert relative_error(got, model(torch.tensor([[5, 6, 7]])).logits[0].detach()) < 1e-5
