"""Tiny random vision chat models, with their processors."""

import base64
import copy
import io

import numpy as np
import torch
import transformers
from PIL import Image

from serve_app.types import Encoded
from tests.support.families import LAYOUTS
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


class ByHand:
    """In place of a processor that needs torchvision: its image processor, and its tokens."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def save_pretrained(self, folder):
        self.tokenizer.save_pretrained(folder)

    def encode(self, parts):
        images = [part for part in parts if not isinstance(part, str)]
        media, texts = self.process(images) if images else ({}, [])
        text = "".join(part if isinstance(part, str) else texts.pop(0) for part in parts)
        tokens = self.tokenizer.encode(text)
        return Encoded(tokens, media and media | self.by_token(np.array([tokens])))

    def by_token(self, tokens):
        return {}


class PixtralByHand(ByHand):
    def process(self, images):
        media = transformers.PixtralImageProcessorPil(patch_size=2)(images, return_tensors="np")
        grids = media["image_sizes"] // 2
        return dict(media), ["<boi>".join(["<image>" * w] * h) + "<eoi>" for h, w in grids]


class Gemma4ByHand(ByHand):
    def process(self, images):
        settings = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
        media = dict(transformers.Gemma4ImageProcessorPil(**settings)(images, return_tensors="np"))
        counts = media.pop("num_soft_tokens_per_image")
        return media, ["<boi>" + "<image>" * count + "<eoi>" for count in counts]

    def by_token(self, tokens):
        return {"mm_token_type_ids": (tokens == self.tokenizer.image_token_id).astype(np.int64)}


class QwenByHand(Gemma4ByHand):
    def process(self, images):
        sizes = {"patch_size": 1, "size": {"shortest_edge": 4, "longest_edge": 100}}
        media = transformers.Qwen2VLImageProcessorPil(**sizes)(images, return_tensors="np")
        counts = media["image_grid_thw"].prod(1) // 4
        return dict(media), ["<boi>" + "<image>" * count + "<eoi>" for count in counts]


def tiny_vision_model(folder, family):
    tokenizer = llama_style_tokenizer()
    names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    more = ["<global-img>", "<fake_token_around_image>", "<end_of_utterance>"]
    tokenizer.add_tokens(more if family == "idefics3" else [], special_tokens=True)
    tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map,
        pad_token="<unk>",
        extra_special_tokens=names,
    )
    text = TINY | {"vocab_size": len(tokenizer), "head_dim": 16, "max_position_embeddings": 512}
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
    elif family == "idefics3":
        config = transformers.Idefics3Config(
            text_config=text | {"model_type": "llama"},
            vision_config=VISION,
            image_token_id=tokenizer.image_token_id,
        )
        edges = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        processor = transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessorPil(**edges),
            tokenizer,
            image_seq_len=4,
            chat_template=TEMPLATE.replace("IMAGE", "<image>"),
        )
    elif family == "gemma4":
        pooling = {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 64}
        joint = {"use_bidirectional_attention": "vision"}
        config = transformers.Gemma4Config(
            text_config=text | copy.deepcopy(LAYOUTS["gemma4_text"]) | joint,
            vision_config=VISION | pooling | {"num_key_value_heads": 2, "head_dim": 16},
            image_token_id=tokenizer.image_token_id,
            tie_word_embeddings=False,
        )
        processor = Gemma4ByHand(tokenizer)
    elif family.startswith("qwen3_5"):
        tower = {"depth": 1, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32}
        config = transformers.AutoConfig.for_model(
            family,
            text_config=text | copy.deepcopy(LAYOUTS[f"{family}_text"]),
            vision_config=tower | {"patch_size": 1, "out_hidden_size": text["hidden_size"]},
            image_token_id=tokenizer.image_token_id,
        )
        processor = QwenByHand(tokenizer)
    elif family == "mistral3":
        config = transformers.Mistral3Config(
            text_config=text | copy.deepcopy(LAYOUTS["ministral3"]) | {"model_type": "ministral3"},
            vision_config=VISION | {"model_type": "pixtral", "patch_size": 1, "head_dim": 16},
            image_token_index=tokenizer.image_token_id,
            tie_word_embeddings=False,
        )
        processor = PixtralByHand(tokenizer)
    else:
        config = transformers.Gemma3Config(
            text_config=text | copy.deepcopy(LAYOUTS["gemma3_text"]),
            vision_config=VISION,
            mm_tokens_per_image=16,
            tie_word_embeddings=False,
            **{f"{name}_index": getattr(tokenizer, f"{name}_id") for name in names},
        )
        processor = transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(size=size),
            tokenizer,
            image_seq_length=16,
            chat_template=TEMPLATE.replace("IMAGE", "<boi>"),
        )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
        # transformers cannot be given an answer that holds this token, so make it unlikely.
        model.lm_head.weight[tokenizer.image_token_id] = 0
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def picture(seed, size=(4, 5)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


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
