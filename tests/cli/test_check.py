import os
import re
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import yaml
from huggingface_hub.utils import TensorInfo

from serve_app import assemble
from serve_app.cli import check
from serve_app.errors import SetupError
from serve_app.weights.files import ModelFiles
from tests.support.cli import refusal, rows, run
from tests.support.models import engine_for, tiny_model
from tests.support.server import ROOT, write_config

GIB = 1 << 30


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_model(folder / "my llama")
    tiny_model(folder / "opt", "opt", ffn_dim=96, word_embed_proj_dim=64)
    return folder


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setattr(check, "_this_machine", lambda: check.Machine(check.available_memory()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(models, tmp_path, monkeypatch, encoding):
    text = """http_options: {host: 127.0.0.1, port: "8123"}
applications:
  - import_path: serve_app:build
    args:
      models:
        - {source: ~/my llama, name: één, quantize: INT4, max_context: "100"}
        - {source: ./my llama, name: two}
"""
    (tmp_path / "a b").write_text(text, encoding, newline="\r\n")
    monkeypatch.setenv("HOME", str(models))
    monkeypatch.chdir(models)
    assert [row[:4] for row in rows(run("check", tmp_path / "a b"))[:2]] == [
        ["één", "fused", "cpu", "100"],
        ["two", "fused", "cpu", "256"],
    ]


@pytest.mark.parametrize(
    ("right", "wrong", "problem"),
    [
        ("http_options", "http_option", "did you mean 'http_options'?"),
        ("host", "hots", "did you mean 'host'?"),
        ("args:", "arg:", "did you mean 'args'?"),
        ("quantize", "quantise", "did you mean 'quantize'?"),
        ("port: 8000", "port: many", "http_options.port: Input should be a valid integer"),
        ("models:", "models: [", "cannot read"),
        ("serve_app:build", "other:app", "has no application"),
    ],
)
def test_a_mistake_in_a_config(tmp_path, right, wrong, problem):
    config = tmp_path / "config.yaml"
    config.write_text((ROOT / "serve_config.yaml").read_text().replace(right, wrong))
    assert problem in refusal("check", config)


@pytest.mark.parametrize(
    ("targets", "problem"),
    [
        (["absent.yaml"], "No such file"),
        (["./absent"], "there is no folder './absent'"),
        (["~no-such-user/x"], "cannot read ~no-such-user/x"),
        (["absent.yaml", "a/b"], "absent.yaml is a config"),
        ([os.devnull], "is not a Serve config"),
    ],
)
def test_a_wrong_target(targets, problem):
    assert problem in refusal("check", *targets)


@pytest.mark.parametrize("name", ["custom_runner", "textgen", "exllama", "jina"])
def test_the_examples_pass_the_check(name, smollm, tmp_path):
    config = yaml.safe_load((ROOT / f"examples/{name}.yaml").read_text())
    config["applications"][0]["args"]["models"][0]["source"] = str(smollm)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    result = run("check", tmp_path / "config.yaml")
    runner = "examples.custom_runner:ShallowRunner" if name == "custom_runner" else "fused"
    assert (result.exit_code, rows(result)[0][1]) == (0, runner)
    assert name != "jina" or "every interface with no API keys" in result.stderr


def test_check_is_honest_about_runners(models, tmp_path):
    assert rows(run("check", models / "opt"))[0][1] == "paged or generic (decided at load)"
    config = write_config(tmp_path, [{"source": str(models / "opt"), "runner": "fused"}])
    assert "the fused runner cannot serve it" in refusal("check", config)


@pytest.mark.parametrize(("quantize", "fits"), [("none", False), ("int4", True)])
def test_check_and_a_replica_agree_on_what_fits(models, quantize, fits, tmp_path, monkeypatch):
    folder = models / "my llama"
    for module in (check, assemble):
        half = (folder / "model.safetensors").stat().st_size // 2
        monkeypatch.setattr(module, "available_memory", lambda half=half: half)
    result = run("check", write_config(tmp_path, [{"source": str(folder), "quantize": quantize}]))
    if fits:
        assert rows(result)[0][5] == "yes"
        assert rows(result)[0][1] == engine_for(folder, quantize=quantize).runner.name
    else:
        with pytest.raises(SetupError) as refused:
            engine_for(folder, quantize=quantize)
        assert rows(result)[0][5] == "no"
        assert str(refused.value) in result.stderr


def test_the_tool_format_is_the_models_own_or_the_chosen_one(smollm, models, tmp_path):
    entries = [
        {"source": str(smollm), "name": "own"},
        {"source": str(smollm), "name": "chosen", "tool_format": "ReAct"},
        {"source": str(models / "my llama"), "name": "mute"},
    ]
    result = run("check", write_config(tmp_path, entries))
    assert [row[6] for row in rows(result)[:3]] == ["smollm2", "react", "unknown"]
    assert re.match("model 'mute': .* tokenizer", result.stderr)


def test_models_share_the_memory(smollm, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "available_memory", lambda: 0.4 * GIB)  # each takes 0.25
    config = write_config(tmp_path, [{"source": str(smollm), "name": name} for name in "ab"])
    result = run("check", config)
    assert [row[4:6] for row in rows(result)[:2]] == [["0.25 GiB", "yes"], ["0.25 GiB", "no"]]
    assert result.exit_code == 1 and "model 'b': its weights need" in result.stderr


@pytest.mark.parametrize(("gpu", "fits"), [(0.5, "no"), (1, "yes")])
def test_the_hub_tells_the_size_of_weights_that_are_not_here(
    models, tmp_path, monkeypatch, gpu, fits
):
    shutil.copy(models / "my llama/config.json", tmp_path)
    tensors = {"weight": TensorInfo("BF16", [7, GIB], (0, 14 * GIB))}
    headers = SimpleNamespace(files_metadata={"model": SimpleNamespace(tensors=tensors)})
    monkeypatch.setattr(ModelFiles, "locate", lambda source, revision: ModelFiles(source, "abc"))
    monkeypatch.setattr(ModelFiles, "folder", lambda _: tmp_path)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", lambda *_, **__: headers)
    monkeypatch.setattr(check, "_this_machine", lambda: check.Machine(64 * GIB, [24 * GIB]))
    result = run("check", write_config(tmp_path, [{"source": "big/model", "gpu": gpu}]))
    assert rows(result)[0][2:6] == [f"cuda (gpu: {gpu})", "256", "14.00 GiB", fits]
