from serve_app.catalog import engine_config
from serve_app.config import ModelConfig
from serve_app.planning.memory import weight_bytes
from serve_app.weights.tensors import Header


def test_a_vision_models_embedding_has_8_bits_at_int4():
    config = engine_config(ModelConfig(source="m", quantize="int4", gpu=0))
    headers = {"embed_tokens.weight": Header.of_safetensors((1000, 64), "BF16")}
    # Each 128 codes have a scale of two bytes, and a zero point of one.
    assert weight_bytes(config, {"text_config": {"vocab_size": 1000}}, headers) == 500 * 131


def test_parts_that_no_runner_loads_take_no_memory():
    config = engine_config(ModelConfig(source="m", gpu=0))
    names = "model.audio_tower.proj.weight", "mtp.fc.weight", "model.layers.0.mlp.up_proj.weight"
    headers = dict.fromkeys(names, Header.of_safetensors((10, 64), "BF16"))
    assert weight_bytes(config, {}, headers) == 10 * 64 * 2
