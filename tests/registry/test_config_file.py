import pytest
import yaml

from serve_app.config import parse_config
from serve_app.errors import SetupError
from serve_app.launcher.document import Document, Flags
from serve_app.registry.config_file import needing_a_restart, reread
from tests.support.server import write_config


def launched(path, **flags):
    [args] = Document.load([str(path)], Flags(**flags)).reloadable().all_args
    return parse_config(args)


def test_the_launchers_flags_still_hold_and_other_keys_are_reported(tmp_path):
    path = write_config(tmp_path, [{"source": "a"}])
    running = launched(path, model={"quantize": "int4"}, args={"api_keys_file": "keys"})
    write_config(tmp_path, [{"source": "b"}], limits={"n": 3})
    new = reread(running, "tokenray")
    assert [(model.source, model.quantize) for model in new.models] == [("b", "int4")]
    assert needing_a_restart(running, new) == ["limits"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("a: [", "cannot read"),
        ("[]", "no list of models"),
        (yaml.dump({"applications": [{"name": "tokenray", "args": {"models": [{}]}}]}), "source"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, content, problem):
    path = write_config(tmp_path, [{"source": "a"}])
    running = launched(path)
    path.write_text(content)
    with pytest.raises(SetupError, match=problem):
        reread(running, "tokenray")
