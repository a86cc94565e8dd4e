"""The families that docs/models.md lists for `paged` and `generic`, against `generate`."""

import pytest
import torch
import transformers

from serve_app.engine.core import Engine
from serve_app.errors import SetupError
from serve_app.runners.hf import probe
from serve_app.weights.files import ModelFiles
from tests.support.families import LARGE_GEMMA_4
from tests.support.models import (
    PROMPTS,
    TINY,
    check_greedy,
    engine_for,
    finish,
    greedy_reference,
    job,
    logits_in_chunks,
    relative_error,
    tiny_model,
)
from tests.support.vision import VISION

MOE = {"num_experts_per_tok": 2}
WINDOW = {"sliding_window": 20}
MIXED = {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"], **WINDOW}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
FAMILIES = {
    "gpt2": ("paged", {}),
    "gpt_bigcode": ("paged", {"num_key_value_heads": 1}),
    "gpt_neox": ("paged", {}),
    "opt": ("paged", {"ffn_dim": 96, "word_embed_proj_dim": 64}),
    "starcoder2": ("paged", WINDOW),
    "olmoe": ("paged", {"num_experts": 4, **MOE}),
    "bloom": ("generic", {}),
    "falcon": ("generic", {}),
    "lfm2": ("generic", {"layer_types": ["conv", "full_attention"]}),
    "mamba": ("generic", {}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_family_gets_its_runner_and_matches_transformers(family, tmp_path):
    runner, settings = FAMILIES[family]
    model, engine = tiny_model(tmp_path, family, **settings), engine_for(tmp_path)
    assert engine.runner.name == runner
    check_greedy(model, engine)
    want = model(torch.tensor([PROMPTS[2]])).logits[0].detach()
    assert relative_error(logits_in_chunks(engine.runner, PROMPTS[2], [20, 1, 12]), want) < 1e-4


@pytest.mark.parametrize("runner", ["paged", "generic"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("mistral", WINDOW), ("qwen3", {"head_dim": 16}), ("granite", {"logits_scaling": 2.0})],
)
def test_runner_can_be_chosen(family, settings, runner, tmp_path):
    model = tiny_model(tmp_path, family, torch.bfloat16, **settings)
    engine = engine_for(tmp_path, runner=runner)
    assert engine.runner.name == runner
    check_greedy(model, engine)
    [again] = finish(engine, job(PROMPTS[0], max_tokens=12))
    assert again.cached_tokens == {"paged": 144, "generic": 0}[runner]
    assert again.tokens == greedy_reference(model, PROMPTS[0], 12)


@pytest.mark.parametrize("family", ["gpt2", "bloom", "mamba"])
def test_preempted_sequences_resume(family, tmp_path):
    model, engine = tiny_model(tmp_path, family), engine_for(tmp_path)
    engine.runner.block_count = 4
    small = Engine(engine.runner, 4)
    prompts = [PROMPTS[0][:14], PROMPTS[2][:14]]
    answers = finish(small, *(job(prompt, max_tokens=40) for prompt in prompts))
    assert [a.tokens for a in answers] == [greedy_reference(model, p, 40) for p in prompts]


@pytest.mark.parametrize("quantize", ["none", "int4"])
def test_the_probe_catches_what_the_config_does_not_show(quantize, tmp_path, monkeypatch):
    tiny_model(tmp_path, "lfm2", **FAMILIES["lfm2"][1])  # its convolutions mix neighbouring tokens
    monkeypatch.setattr(probe, "check_config", lambda *args: None)
    with pytest.raises(SetupError, match="differs from its plain forward pass"):
        engine_for(tmp_path, runner="paged", quantize=quantize)


def test_gemma_4_whose_layers_differ_can_be_left_to_transformers(tmp_path):
    model = tiny_model(tmp_path, "gemma4_text", **LARGE_GEMMA_4)
    check_greedy(model, engine_for(tmp_path, runner="generic"))


def test_llama_4_serves_text(tmp_path):
    text = TINY | {"head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 2}
    vision = VISION | {"intermediate_size": 128, "vision_output_dim": 32}
    vision |= {"projector_input_dim": 32, "projector_output_dim": 32}
    torch.manual_seed(0)
    config = transformers.Llama4Config(text_config=text, vision_config=vision)
    model = transformers.Llama4ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    engine = engine_for(tmp_path)
    assert engine.runner.name == "generic"
    check_greedy(model, engine)


def test_dynamic_rope_falls_back(tmp_path):
    model, engine = tiny_model(tmp_path, rope_parameters=DYNAMIC), engine_for(tmp_path)
    assert engine.runner.name == "generic"
    check_greedy(model, engine)


def test_a_runner_that_was_asked_for_says_why_it_cannot(tmp_path):
    tiny_model(tmp_path, "gemma2", **MIXED)
    with pytest.raises(
        SetupError, match="paged runner cannot serve it: its attention uses softcap"
    ):
        engine_for(tmp_path, runner="paged")


@pytest.mark.slow
def test_distilgpt2():
    folder = ModelFiles.locate("distilbert/distilgpt2").weights_folder()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    check_greedy(model, engine_for(folder, runner="paged"))
    quantized = engine_for(folder, quantize="int8").runner
    want = model(torch.tensor([PROMPTS[2]])).logits[0].detach()
    assert quantized.name == "paged"
    assert relative_error(logits_in_chunks(quantized, PROMPTS[2]), want) < 0.03


def test_bart_with_its_forced_first_token(tmp_path):
    sizes = {
        f"{side}_{name}": 2
        for side in ("encoder", "decoder")
        for name in ("layers", "attention_heads")
    }
    config = transformers.BartConfig(
        vocab_size=331, d_model=32, init_std=0.5, forced_eos_token_id=None, **sizes
    )
    torch.manual_seed(0)
    model = transformers.BartForConditionalGeneration(config).eval()
    model.generation_config.forced_bos_token_id = 7
    model.save_pretrained(tmp_path)
    want = model.generate(torch.tensor([PROMPTS[0]]), max_new_tokens=9, eos_token_id=None)[
        0
    ].tolist()
    engine = engine_for(tmp_path)
    whole, resumed = finish(
        engine,
        *(job(PROMPTS[0], done, encoder_decoder=True, max_tokens=8) for done in ([], want[2:5])),
    )
    assert (want[1], whole.tokens, resumed.tokens) == (7, want[2:], want[5:])
