import yaml
from ray.serve.schema import ServeDeploySchema

from serve_app.config import Config
from tests.support.server import ROOT


def test_the_example_is_the_usual_config_on_ollamas_port():
    example, usual = (
        yaml.safe_load((ROOT / name).read_text())
        for name in ("examples/ollama.yaml", "serve_config.yaml")
    )
    config = ServeDeploySchema(**example)
    assert config.http_options.port == 11434
    assert example["controller_options"] == usual["controller_options"]
    models = Config(**config.applications[0].args).models
    assert [model.name for model in models] == ["smollm2", "all-minilm"]
