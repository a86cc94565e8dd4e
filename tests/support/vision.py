"""Tiny random vision chat models, with their processors."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.models import TINY, llama_style_tokenizer

VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
)


def tiny_vision_model(folder, family):
    tokenizer = llama_style_tokenizer()
    names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map,
        pad_token="<unk>",
        extra_special_tokens=names,
    )
    text = TINY | {"vocab_size": len(tokenizer), "head_dim": 16}
    size = {"height": 32, "width": 32}
    if family == "llava":
        config = transformers.LlavaConfig(
            text_config=transformers.LlamaConfig(**text),
            vision_config=transformers.CLIPVisionConfig(**VISION),
            image_token_index=tokenizer.image_token_id,
        )
        processor = transformers.LlavaProcessor(
            transformers.CLIPImageProcessorPil(size=size, crop_size=size),
            tokenizer,
            patch_size=8,
            num_additional_image_tokens=1,
            vision_feature_select_strategy="default",
            chat_template=TEMPLATE.replace("IMAGE", "<image>"),
        )
    else:
        config = transformers.Gemma3Config(
            text_config=text,
            vision_config=VISION,
            mm_tokens_per_image=4,
            tie_word_embeddings=False,
            **{f"{name}_index": getattr(tokenizer, f"{name}_id") for name in names},
        )
        processor = transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(size=size),
            tokenizer,
            image_seq_length=4,
            chat_template=TEMPLATE.replace("IMAGE", "<boi>"),
        )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8))


def encoded(image, format="PNG"):
    file = io.BytesIO()
    image.save(file, format)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def vision_reference(model, processor, images, count):
    """The prompt's length, and the greedy answer's tokens."""
    parts = [{"type": "image", "image": image} for image in images] + [
        {"type": "text", "text": "is"}
    ]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": parts}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    length = inputs["input_ids"].shape[1]
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)
    return length, output[0, length:].tolist()
