"""Every family in `models/`, on both backends, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

from serve_app.engine.core import Engine
from serve_app.weights.files import ModelFiles
from tests.support.families import (
    DENSE,
    EXPERTS,
    LARGE_GEMMA_4,
    LAYOUTS,
    MULTI_QUERY,
    WINDOW,
    long_rope,
)
from tests.support.models import (
    PROMPTS,
    check_greedy,
    engine_for,
    finish,
    greedy_reference,
    job,
    logits_in_chunks,
    tiny_model,
)

TOKENS = np.random.default_rng(0).integers(3, 331, 100).tolist()
RUNNERS = ["fused", "fused-gpu"]
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    **{family: {"family": family, **layout} for family, layout in LAYOUTS.items()},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "one layer": {"num_hidden_layers": 1},
    "odd sizes": {"hidden_size": 60, "intermediate_size": 77, "head_dim": 20},
    "one kv head": {"hidden_size": 104, "num_attention_heads": 26, "num_key_value_heads": 1},
    "no grouping": {"num_key_value_heads": 4, "head_dim": 48},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    "yarn": {"rope_parameters": {"rope_type": "yarn", **SCALED}},
    "llama3 rope": {"rope_parameters": LLAMA3 | SCALED},
    "qwen2, no window": {"family": "qwen2"},
    "granite 4, no rope": {"family": "granitemoehybrid", **DENSE},
    "gpt_bigcode, exact gelu": {
        "family": "gpt_bigcode",
        **MULTI_QUERY,
        "activation_function": "gelu",
        "n_inner": 77,
        "scale_attn_weights": False,
    },
    "smollm3, no window": {"family": "smollm3", "no_rope_layers": [0, 1]},
    "gemma4, as the large ones": {"family": "gemma4_text", **LARGE_GEMMA_4},
    "phi3, plain rope": {"family": "phi3"},
    "phi3, within its short context": {"family": "phi3", **long_rope(100)},
    "gemma3, capped logits": {"family": "gemma3_text", "final_logit_softcapping": 2.0},
    "qwen3_moe, a dense layer and shares that do not add up": {
        "family": "qwen3_moe",
        **EXPERTS,
        **WINDOW,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [0],
    },
    "mixtral, odd sizes and one expert a token": {
        "family": "mixtral",
        "num_experts_per_tok": 1,
        "hidden_size": 60,
        "intermediate_size": 76,
        "head_dim": 20,
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, tmp_path):
    want = tiny_model(tmp_path, **VARIANTS[variant])(torch.tensor([TOKENS])).logits[0].detach()
    for runner in RUNNERS:
        got = logits_in_chunks(engine_for(tmp_path, runner=runner).runner, TOKENS, [45, 1, 1, 53])
        np.testing.assert_allclose(got, want, atol=1e-4, err_msg=runner)


@pytest.mark.parametrize("runner", ["auto", pytest.param("fused-gpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", LAYOUTS)
def test_answers_in_a_batch_from_the_prefix_cache_and_after_preemption(family, runner, tmp_path):
    model = tiny_model(tmp_path, family, **LAYOUTS[family])
    engine = engine_for(tmp_path, runner=runner)
    assert engine.runner.name == runner.replace("auto", "fused")
    check_greedy(model, engine)
    [again] = finish(engine, job(PROMPTS[0], max_tokens=12))
    cached = 128 if engine.runner.cache_spec.state_layers else 144  # up to a saved state
    assert (again.cached_tokens, again.tokens) == (cached, greedy_reference(model, PROMPTS[0], 12))
    engine.runner.block_count = 4  # either answer alone fills them
    prompts = [PROMPTS[0][:14], PROMPTS[2][:14]]
    answers = finish(Engine(engine.runner, 4), *(job(p, max_tokens=40) for p in prompts))
    assert [a.tokens for a in answers] == [greedy_reference(model, p, 40) for p in prompts]


@pytest.mark.parametrize("family", sorted({*LAYOUTS} - {"granitemoehybrid", "gpt_bigcode"}))
def test_what_config_json_leaves_out_is_as_transformers_assumes(family, tmp_path):
    """Only the sizes are stated. Six layers, so that each pattern of layers shows."""
    small = {"moe_intermediate_size": 8, "num_experts": 10} if family == "qwen3_moe" else {}
    small |= {"intermediate_size": 8, "num_local_experts": 6} if family == "gpt_oss" else {}
    small |= {"vocab_size_per_layer_input": 331} if family == "gemma4_text" else {}
    if family == "qwen3_5_moe_text":
        small |= {
            "moe_intermediate_size": 8,
            "shared_expert_intermediate_size": 8,
            "num_experts": 10,
        }
    if family.startswith("qwen3_5"):
        small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    tied = transformers.AutoConfig.for_model(family).tie_word_embeddings
    model = tiny_model(tmp_path, family, num_hidden_layers=6, tie_word_embeddings=tied, **small)
    if family == "gemma4_text":  # it leaves scaling to this norm, or float32's rounding would grow
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.data /= 16
        model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    sizes = [key for key in config if key.endswith(("_size", "_heads", "hidden_layers"))]
    sizes += {"num_experts", "num_local_experts", "vocab_size_per_layer_input"} & {*config}
    sizes += ["rope_parameters"] if family == "ministral3" else []
    kept = {key: config[key] for key in ("model_type", "max_position_embeddings", *sizes)}
    (tmp_path / "config.json").write_text(json.dumps(kept))
    got = logits_in_chunks(engine_for(tmp_path, runner="fused").runner, TOKENS)
    np.testing.assert_allclose(got, model(torch.tensor([TOKENS])).logits[0].detach(), atol=2e-4)


@pytest.mark.parametrize("family", ["llama", "gpt_bigcode"])
def test_a_model_that_was_saved_without_its_head(family, tmp_path):
    model = tiny_model(tmp_path / "whole", family, **LAYOUTS[family], tie_word_embeddings=True)
    model.base_model.save_pretrained(tmp_path)
    got = logits_in_chunks(engine_for(tmp_path, runner="fused").runner, TOKENS)
    np.testing.assert_allclose(got, model(torch.tensor([TOKENS])).logits[0].detach(), atol=1e-4)


@pytest.mark.slow
def test_the_real_granite_4():
    folder = ModelFiles.locate("ibm-granite/granite-4.0-350m").weights_folder()
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    engine = engine_for(folder)
    [answer] = finish(engine, job(prompt, max_tokens=8))
    assert (engine.runner.name, "Paris" in tokenizer.decode(answer.tokens)) == ("fused", True)
    text = prompt + answer.tokens
    with torch.no_grad():
        want = model(torch.tensor([text]), use_cache=False).logits[0]
    np.testing.assert_allclose(logits_in_chunks(engine.runner, text), want, atol=2e-3)
