"""Tiny random models and tokenizers, made by transformers."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from serve_app.config import ModelConfig
from serve_app.runners.loading import load_engine
from serve_app.types import Job, SamplingParams

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "vocab_size": 331,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def tiny_model(folder, family="llama", dtype=torch.float32, **overrides):
    """Save a random decoder, and return it in float32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(TINY | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Norms and biases start as ones and zeros, which would hide a loader that skips them.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.to(dtype).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def llama_style_tokenizer():
    """As Llama 2's: a BOS, spaces as U+2581 with the first one stripped, and byte fallback."""
    letters = "▁abcdefghijklmnopqrstuvwxyzTFP.:"
    merges = [("▁", "i"), ("▁i", "s"), ("▁", "P"), ("a", "r"), ("▁P", "ar"), ("i", "s")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    vocabulary = {piece: i for i, piece in enumerate(pieces + [a + b for a, b in merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template="{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
        "{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}",
    )


def engine_for(folder, **settings):
    return load_engine(ModelConfig(source=str(folder), **settings), folder)


def finish(engine, *jobs):
    """Run jobs together, and return everything that each produced."""
    sequences = [engine.add(job) for job in jobs]
    while not engine.idle:
        engine.step()
    return [sequence.report() for sequence in sequences]


def job(prompt, generated=(), **sampling):
    return Job(prompt, SamplingParams(**{"temperature": 0, "seed": 0} | sampling), generated)


def greedy_reference(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None} | options
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return output[0, len(prompt) :].tolist()
