import json

import pytest

from serve_app.weights.selection import small_files, weight_files

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = {"model.safetensors.index.json": {"weight_map": dict(zip("ab", SHARDS, strict=True))}}


def test_small_files():
    wanted = [
        "config.json",
        "hf_quant_config.json",
        "tokenizer.model",
        "additional_chat_templates/tool_use.jinja",
        "1_Pooling/config.json",
    ]
    others = ["README.md", "onnx/config.json", "checkpoint-5/config.json", "model.safetensors"]
    escapes = ["../config.json", "/config.json", "1_a/../../config.json"]
    assert small_files(wanted + others + escapes) == wanted


@pytest.mark.parametrize(
    ("wanted", "others", "settings"),
    [
        (["model.safetensors"], ["model.fp16.safetensors", "pytorch_model.bin"], {}),
        (SHARDS, ["consolidated.safetensors", "model.fp32-00001-of-00001.safetensors"], INDEX),
        (["pytorch_model.bin"], ["training_args.bin", "original/model.safetensors", "a.pt"], {}),
        (["adapter_model.safetensors"], ["adapter_model.bin", "optimizer.pt"], {}),
        (
            ["gptq-4bit.safetensors"],
            ["gptq-8bit.safetensors", "model.safetensors"],
            {"quantize_config.json": {"model_file_base_name": "gptq-4bit"}},
        ),
        (["model.safetensors", "2_Dense/pytorch_model.bin"], ["pytorch_model.bin"], {}),
        (["model.safetensors", "projector.safetensors"], ["a.bin"], {"modeling.py": ""}),
        (SHARDS, [], {"model.safetensors.index.json": ["damaged"]}),
        ([], ["model.onnx"], {}),
    ],
)
def test_one_set_of_weights(wanted, others, settings, tmp_path):
    for name, content in settings.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert weight_files(others + wanted, tmp_path) == wanted
