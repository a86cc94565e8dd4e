"""Tiny random models and tokenizers, made by transformers."""

import copy
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from serve_app.assemble import load_engine
from serve_app.backends.torch.packing import from_matrix
from serve_app.catalog import describe
from serve_app.config import ModelConfig
from serve_app.engine.batch import Batch, Chunk
from serve_app.engine.cache_spec import EMPTY_STATE
from serve_app.runners.hf.linear import UnpackingLinear
from serve_app.types import Job, SamplingParams

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPTQ = {path.name: path for path in sorted(Path(__file__).parents[1].glob("data/gptq/*-*"))}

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
    "tie_word_embeddings": False,  # or a random model only ever repeats its last token
}
PROMPTS = [np.random.default_rng(n).integers(3, 331, n).tolist() for n in (150, 5, 33)]


def tiny_model(folder, family="llama", dtype=torch.float32, **overrides):
    """Save a random decoder, and return it in float32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(TINY | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Norms and biases start as ones and zeros, which would hide a loader that skips them.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # as it starts, a state would be forgotten within a token
                parameter.uniform_(-5, 0)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder)
    # torch's own attention has no soft cap, and transformers then leaves it out.
    attention = "eager" if family == "gemma2" else None
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation=attention
    )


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
        "{% if m.role == 'system' %}{{ raise_exception('no system here') }}{% endif %}"
        "{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}",
    )


def spec_for(folder, **settings):
    return describe(ModelConfig(source=str(folder), **settings))


def engine_for(folder, **settings):
    return load_engine(spec_for(folder, **settings))


def finish(engine, *jobs):
    """Run jobs together, and return everything that each produced."""
    sequences = [engine.add(job) for job in jobs]
    while not engine.idle:
        engine.step()
    return [sequence.report() for sequence in sequences]


def job(prompt, generated=(), adapter=None, encoder_decoder=False, task="generate", **sampling):
    params = SamplingParams(**{"temperature": 0, "seed": 0} | sampling)
    return Job(prompt, params, generated, adapter, encoder_decoder=encoder_decoder, task=task)


def logits_in_chunks(runner, tokens, sizes=None, adapter=None):
    blocks, start, rows = [9, 2, 7, 4, 0, 5, 1], 0, []
    is_long = len(tokens) > (runner.cache_spec.short_context or len(tokens))
    slots = EMPTY_STATE, 0
    for size in sizes or [len(tokens)]:
        part = tokens[start:][:size]
        chunk = Chunk(part, start, blocks, size, job(tokens, (), adapter), -2, is_long, (), slots)
        slots = slots[1], 1 - slots[1]
        rows.append(np.asarray(runner.forward(Batch.pack([chunk], runner.adapter_names))).copy())
        start += size
    runner.release(-2)
    return np.concatenate(rows)


def relative_error(got, want):
    return np.linalg.norm(got - np.asarray(want)) / np.linalg.norm(want)


def greedy_reference(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None} | options
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
    return output[0, len(prompt) :].tolist()


def check_greedy(model, engine):
    """Three prompts together, one of them longer than a step."""
    answers = finish(engine, *(job(prompt, max_tokens=12) for prompt in PROMPTS))
    assert [a.tokens for a in answers] == [greedy_reference(model, p, 12) for p in PROMPTS]


def gptq_expected(folder):
    expected = load_file(folder / "expected.safetensors")
    return expected["input_ids"][0].tolist(), expected["logits"][0]


def unpacking(runner, matrix, outputs, inputs):
    """In place of `TransformersRunner._wrap`, it gives a CPU a GPU's float activations."""
    return UnpackingLinear(from_matrix(matrix, [outputs], inputs, runner.dtype), runner.dtype)


def adapt(model, folder, **settings):
    """Save a random LoRA adapter, and return PEFT's model with it."""
    config = peft.LoraConfig(task_type="CAUSAL_LM", **{"init_lora_weights": False} | settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted
