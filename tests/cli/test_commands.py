import yaml
from typer.main import get_command

from serve_app.cli import app
from tests.support.cli import run
from tests.support.server import ROOT


def printed(*arguments):
    return yaml.safe_load(run("serve", *arguments, "--print-config").stdout)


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
