import json
import re

import pytest

from serve_app.app import bind, describe_all
from serve_app.config import Config, Limits, ModelConfig, parse_config
from serve_app.errors import SetupError
from tests.support.models import (
    tiny_model,
)
from tests.support.server import ROOT


def test_values_as_people_write_them():
    written = {
        "source": " a/b ",
        "quantize": "INT4",
        "threads": "2",
        "gpu": "Auto",
        "cpus": None,
        "name": 7,
    }
    [model] = parse_config({"models": [written]}).models
    assert model == ModelConfig(source="a/b", name="7", quantize="int4", threads=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantise": "int8"}, "args.models[0]: unknown key 'quantise'; did you mean 'quantize'?"),
        ({"quantize": "int3"}, "[0].quantize: Input should be 'none', 'int8', 'int4' or 'fp8'"),
        ({"max_batch": 0}, "args.models[0].max_batch: Input should be greater than 0"),
        ({"source": None}, "args.models[0].source: Field required"),
        ({"cpus": 1.5}, "above 1 it must be a whole number"),
        ({"max_context": 257}, "max_context is 257, above its 256"),
        ({"source": "./absent"}, "there is no folder './absent'"),
        ({"source": "not a name"}, "'not a name' is neither a folder nor a model on the hub"),
        ({"autoscaling": {"max_replica": 2}}, "did you mean 'max_replicas'?"),
        (
            {"autoscaling": {"min_replicas": 3, "max_replicas": 2}},
            "max_replicas (2) must be greater",
        ),
    ],
)
def test_a_mistake_is_named_in_one_line(settings, message, tmp_path):
    tiny_model(tmp_path)
    with pytest.raises(SetupError, match=re.escape(message)) as caught:
        bind(*describe_all({"models": [{"source": str(tmp_path)} | settings]}))
    assert "\n" not in str(caught.value)


def test_names_must_differ():
    with pytest.raises(SetupError, match="2 models are named 'a/b'"):
        parse_config({"models": [{"source": "a/b"}, {"source": "a/b"}]})


def test_generation_config_gives_end_tokens_and_defaults(tmp_path):
    tiny_model(tmp_path)
    settings = {"eos_token_id": [7, 9], "temperature": 0.6, "top_k": None}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    _, [spec] = describe_all({"models": [{"source": str(tmp_path)}]})
    assert (spec.card.end_tokens, spec.card.sampling_defaults) == ({2, 7, 9}, {"temperature": 0.6})


def test_the_docs_list_every_key():
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/configuration.md").read_text(), re.M)
    assert set(documented) >= {
        *Config.model_fields,
        *ModelConfig.model_fields,
        *Limits.model_fields,
    }
