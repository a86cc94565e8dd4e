"""Vision models whose processors need torchvision, where it is not installed."""

import json
from importlib.util import find_spec

import pytest

from serve_app.errors import RequestError
from serve_app.text.prompt.chat import ChatEncoder
from serve_app.text.prompt.processors import load_processor
from serve_app.types import Chat
from tests.support.models import TINY, llama_style_tokenizer, spec_for
from tests.support.vision import data_url, encoded, picture

PROCESSORS = {
    "qwen3_5": ("Qwen3VLProcessor", "Qwen2VLImageProcessor"),
    "gemma4": ("Gemma4Processor", "Gemma4ImageProcessor"),
    "llama4": ("Llama4Processor", "Llama4ImageProcessor"),
}


def save(folder, family):
    processor, image_processor = PROCESSORS[family]
    files = {
        "config.json": {"model_type": family, "text_config": TINY, "vision_config": {}},
        "preprocessor_config.json": {
            "processor_class": processor,
            "image_processor_type": image_processor,
        },
        "chat_template.json": {
            "chat_template": "{% for m in messages %}:{{ m.content }}{% endfor %}"
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    tokenizer = llama_style_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)


@pytest.mark.skipif(bool(find_spec("torchvision")), reason="torchvision is installed")
@pytest.mark.parametrize("family", PROCESSORS)
def test_text_is_served_and_an_image_says_what_to_install(family, tmp_path):
    save(tmp_path, family)
    tokenizer = load_processor(tmp_path)
    encoder = ChatEncoder(spec_for(tmp_path), tokenizer, tokenizer, lambda *_: None)
    prompt = encoder.encode(Chat([{"role": "user", "content": "is"}]), None)
    assert tokenizer.decode(prompt.tokens) == ":is"
    image = {"type": "image", "url": data_url(encoded(picture(0)))}
    with pytest.raises(RequestError, match="pip install torchvision"):
        encoder.encode(Chat([{"role": "user", "content": [image]}]), None)


def test_any_other_fault_of_a_processor_is_raised(tmp_path):
    save(tmp_path, "llama4")
    (tmp_path / "preprocessor_config.json").write_text("{")
    with pytest.raises(OSError, match="not a valid JSON"):
        load_processor(tmp_path)
