from serve_app.catalog import engine_config
from serve_app.config import ModelConfig
from serve_app.engine.config import EngineConfig


def test_an_engine_alone_has_the_configs_defaults():
    assert engine_config(ModelConfig(source="a", name="model")) == EngineConfig("a")


def test_a_gpu_share_makes_the_device_cuda():
    config = engine_config(ModelConfig(source="a", gpu=0.5))
    assert (config.device, config.gpu_share) == ("cuda", 0.5)
