import socket
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.models import llama_style_tokenizer, tiny_model
from tests.support.server import BIN, running, wait_for, write_config

LAUNCH = ("tokenray", "serve")


@pytest.fixture
def model(tmp_path):
    tiny_model(tmp_path / "my model")
    llama_style_tokenizer().save_pretrained(tmp_path / "my model")
    return {"source": str(tmp_path / "my model")}


def refusal(config):
    result = subprocess.run([BIN / "tokenray", "serve", config], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    return line


def test_a_wrong_key(model, tmp_path):
    line = refusal(write_config(tmp_path, [model | {"thread": 1}]))
    assert line == "tokenray: args.models[0]: unknown key 'thread'; did you mean 'threads'?"


def test_a_wrong_model_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "'no/such-model' is not a folder" in refusal(
        write_config(tmp_path, [{"source": "no/such-model"}])
    )


def test_a_missing_config(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.yaml")


def test_a_busy_port(model, tmp_path):
    config = write_config(tmp_path, [model])
    port = yaml.safe_load(config.read_text())["http_options"]["port"]
    with socket.create_server(("127.0.0.1", port)):
        assert (
            refusal(config)
            == f"tokenray: cannot listen on 127.0.0.1:{port}: Address already in use"
        )


def test_bare_serve_run_logs_the_same_line(model, tmp_path):
    with running(write_config(tmp_path, [model | {"thread": 1}])) as server:
        wait_for(lambda: "tokenray: args.models[0]: unknown key 'thread'" in server.log, 120)


def test_a_model_that_fails_to_load_ends_the_launch(model, tmp_path):
    (tmp_path / "my model/model.safetensors").write_bytes(b"cut short")
    with running(write_config(tmp_path, [model]), LAUNCH) as server:
        assert server.process.wait(240) == 1
        assert "model.safetensors is damaged" in server.log.splitlines()[-1]


def test_it_serves_and_leaves_no_process(model, tmp_path):
    with running(write_config(tmp_path, [model]), LAUNCH) as server:
        wait_for(lambda: f"Tokenray is serving at {server.url}" in server.log, 240)
        assert server.post("/v1/completions", {"prompt": "a", "max_tokens": 2}).ok
        family = server.process.children(recursive=True)
        # Ray's dashboard is what would ask the cloud metadata addresses, but for this file.
        homes = {p.environ()["HOME"] for p in family if "dashboard.py" in " ".join(p.cmdline())}
        [home] = map(Path, homes)
        assert home.name.startswith("tokenray-")
        assert (home / "ray_bootstrap_config.yaml").exists()
        server.process.terminate()
        assert server.process.wait(60) == 0
        alive = psutil.wait_procs(family, timeout=10)[1]
        assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []
