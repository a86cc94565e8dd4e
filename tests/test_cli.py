"""The commands that start no Ray."""

import asyncio
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
from types import SimpleNamespace

import huggingface_hub
import pytest
import yaml
from huggingface_hub.utils import TensorInfo
from typer.main import get_command
from typer.testing import CliRunner

from serve_app import assemble
from serve_app.cli import app, check
from serve_app.errors import SetupError
from serve_app.types import Progress
from serve_app.weights.files import ModelFiles
from tests.support.local import Scripted, serving
from tests.support.models import engine_for, spec_for, tiny_model
from tests.support.server import BIN, ROOT, free_port, wait_for, write_config

GIB = 1 << 30


def run(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def refusal(*arguments, **options):
    result = run(*arguments, **options)
    assert result.exit_code == 1
    [line] = result.stderr.splitlines()
    return line


def printed(*arguments):
    return yaml.safe_load(run("serve", *arguments, "--print-config").stdout)


def rows(result):
    return [re.split("  +", line) for line in result.stdout.splitlines()[1:]]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_model(folder / "my llama")
    tiny_model(folder / "opt", "opt", ffn_dim=96, word_embed_proj_dim=64)
    return folder


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setattr(check, "_gpu_memories", list)


def test_the_manual_has_every_flag():
    manual = (ROOT / "docs/cli.md").read_text()
    for name, command in get_command(app).commands.items():
        assert f"tokenray {name}" in manual
        flags = [flag for option in command.params for flag in option.opts if flag[0] == "-"]
        assert name == "quantize" or [flag for flag in flags if f"`{flag}" not in manual] == []


def test_flags_stand_for_a_config():
    expected = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    assert printed() == expected
    expected["http_options"]["port"] = 9
    models = [{"source": source, "quantize": "int4", "gpu": 0.5} for source in ("a/b", "c d")]
    expected["applications"][0]["args"] |= {"models": models, "api_keys_file": "k"}
    flags = "--port", 9, "--quantize", "int4", "--gpu", 0.5, "--api-keys-file", "k"
    assert printed("a/b", "c d", *flags) == expected


def test_flags_change_a_config():
    config = printed(ROOT / "examples/textgen.yaml", "--host", "::1", "--max-context", 64)
    assert (config["http_options"]["host"], config["http_options"]["port"]) == ("::1", 5005)
    assert config["applications"][0]["args"]["models"][0]["max_context"] == 64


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
def test_check_and_a_replica_agree_on_what_fits(models, quantize, fits, monkeypatch):
    folder = models / "my llama"
    for module in (check, assemble):
        half = (folder / "model.safetensors").stat().st_size // 2
        monkeypatch.setattr(module, "available_memory", lambda half=half: half)
    result = run("check", folder, "--quantize", quantize)
    if fits:
        assert rows(result)[0][-1] == "yes"
        assert rows(result)[0][1] == engine_for(folder, quantize=quantize).runner.name
    else:
        with pytest.raises(SetupError) as refused:
            engine_for(folder, quantize=quantize)
        assert rows(result)[0][-1] == "no"
        assert str(refused.value) in result.stderr


def test_models_share_the_memory(smollm, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "available_memory", lambda: 0.4 * GIB)  # each takes 0.25
    config = write_config(tmp_path, [{"source": str(smollm), "name": name} for name in "ab"])
    result = run("check", config)
    assert [row[-2:] for row in rows(result)[:2]] == [["0.25 GiB", "yes"], ["0.25 GiB", "no"]]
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
    monkeypatch.setattr(check, "_gpu_memories", lambda: [24 * GIB])
    result = run("check", write_config(tmp_path, [{"source": "big/model", "gpu": gpu}]))
    assert rows(result)[0][2:] == [f"cuda (gpu: {gpu})", "256", "14.00 GiB", fits]


class Model(Scripted):
    talking = False

    async def generate(self, *arguments, **options):
        if self.script[0] is not ...:
            async for progress in super().generate(*arguments, **options):
                yield progress
            return
        self.talking = self.script.pop(0)
        try:
            while True:
                yield Progress(self.tokenizer.encode(" more"))
                await asyncio.sleep(0.05)
        finally:
            self.talking = False

    async def status(self):
        place = {"id": "r1", "node": "0123456789", "device": "cuda", "gpu_ids": ["0", "1"]}
        load = {"running": 3, "waiting": 1, "kv_blocks_held": 5, "kv_blocks": 20}
        replicas = [place | load | {"runner": "paged"}]
        return {"state": "ready", "error": "bad\x1b[2J\nnews", "queued": 2, "replicas": replicas}


@pytest.fixture(scope="module")
def running_server(smollm, tmp_path_factory):
    keys = tmp_path_factory.mktemp("cli") / "keys"
    keys.write_text("sesame")
    spec = spec_for(smollm, name="small")
    with serving(spec, Model(spec), api_keys_file=str(keys)) as server:
        yield server


@pytest.fixture
def model(running_server, monkeypatch):
    monkeypatch.setenv("TOKENRAY_URL", f"127.0.0.1:{running_server.port}/v1/")
    monkeypatch.setenv("TOKENRAY_API_KEY", "sesame\r\n")
    return running_server.model


@pytest.mark.parametrize("command", [["chat", "a"], ["status"], ["bench"], ["bench", "--model=a"]])
def test_no_server_and_no_key(command, model):
    url = f"http://127.0.0.1:{free_port()}"
    assert url in refusal(*command, "--url", url)
    assert "is not an address" in refusal(*command, "--url", "ftp://127.0.0.1")
    assert "needs an API key" in refusal(*command, env={"TOKENRAY_API_KEY": None})
    assert "refused the API key" in refusal(*command, "--api-key", "wrong")


def test_chat_in_a_pipe(model):
    model.script = ["[red]One\x1b[2J\n\ttwo"]
    flags = "--system", "Be brief.", "--temperature", 0.5
    result = run("chat", "Sum up:", *flags, input=b"\xef\xbb\xbfa\r\nb\r\n")
    assert (result.stdout, result.stderr) == ("[red]One[2J\n\ttwo\n", "")
    assert re.search(r"Be brief.*user\nSum up:\n\na\nb<", model.prompt, re.S)
    assert model.jobs[-1].sampling.temperature == 0.5


def test_chat_that_fails(model):
    assert "nothing to ask" in refusal("chat", input=" ")
    assert "answered 404" in refusal("chat", "a", "--model", "absent")
    model.script = ["Half", RuntimeError()]
    assert "The server failed" in refusal("chat", "a")


def test_chat_on_a_terminal(model):
    ours, theirs = pty.openpty()
    chat = subprocess.Popen(
        [BIN / "tokenray", "chat"],
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        # Tests that run in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def after(text, keys=""):
        seen = b""
        while not re.search(text.encode(), seen, re.S):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        os.write(ours, keys.encode())

    try:
        model.script = [..., "Second answer", "Third answer"]
        after("Chatting with small.*> ", "First question\n")
        after("more more")
        chat.send_signal(signal.SIGINT)
        wait_for(lambda: not model.talking)
        after("> ", "Second question\n")
        after("Second answer.*> ", "/clear\n")
        assert re.search("First question.* more more.*Second question", model.prompt, re.S)
        after("> ", "Third question\n")
        after("Third answer.*> ", "\x04")
        assert "Second" not in model.prompt
        assert chat.wait(60) == 0
    finally:
        chat.kill()


def test_status(model):
    assert rows(run("status")) == [
        ["small", "ready", "2", "r1", "01234567", "cuda (GPU 0,1)", "paged", "3", "1", "25%"],
        ["small: bad[2J news"],
    ]
    assert json.loads(run("status", "--json").stdout)["models"]["small"]["queued"] == 2


def test_bench(model):
    model.script, model.jobs = ["a b c"] * 7, []  # one to warm up, and two rounds of 1 + 2
    results = json.loads(run("bench", "--streams", "1, 2", "--new-tokens", 9, "--json").stdout)
    assert [result["streams"] for result in results] == [1, 2]
    assert all(result["tokens_per_s"] > 0 for result in results)
    assert [job.sampling.max_tokens for job in model.jobs[1:]] == [9] * 6
    model.script = ["a", RuntimeError()]
    assert "The server failed" in refusal("bench")
    assert "must be counts" in refusal("bench", "--streams", "0,x")
