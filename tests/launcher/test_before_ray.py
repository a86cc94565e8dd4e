"""What `tokenray serve` does before it starts Ray."""

import os
import socket
import subprocess
import sys

import yaml

from tests.support.server import BIN, write_config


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


def test_a_printed_config_keeps_its_text_in_an_ascii_locale(model, tmp_path):
    config = write_config(tmp_path, [model | {"name": "Zoë"}])
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [BIN / "tokenray", "serve", config, "--print-config"]
    printed = subprocess.check_output(command, env=ascii_only)
    assert yaml.safe_load(printed) == yaml.safe_load(config.read_text())


def test_importing_the_launcher_leaves_ray_to_be_configured():
    script = "import sys, serve_app.cli, serve_app.launcher; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
