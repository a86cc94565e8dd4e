import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from serve_app.backends.cpu import disk_cache
from serve_app.backends.torch.devices import HostCpu
from serve_app.backends.torch.weights import buffer_bytes
from serve_app.errors import SetupError
from serve_app.plan import loaded_size
from serve_app.weights.formats import base
from serve_app.weights.headers import read_headers
from tests.support.gguf_files import random_model, write_gguf
from tests.support.models import (
    PROMPTS,
    adapt,
    engine_for,
    logits_in_chunks,
    relative_error,
    spec_for,
)

TOKENS = PROMPTS[2]
WIDE = {"hidden_size": 256, "intermediate_size": 256}  # as a K-quant needs
EXACT = [Type.Q4_0, Type.Q5_0, Type.Q8_0, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.MXFP4]
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "final_logit_softcapping": 5.0,
    "vocab_size_per_layer_input": 331,
    "tie_word_embeddings": True,
}
QWEN35 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
LAYOUTS = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 16384}),
    "llama3-refitted": (
        "llama",
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}, "head_dim": 64},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": (
        "granite",
        {
            "attention_multiplier": 0.1,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "logits_scaling": 2.0,
        },
    ),
    "gemma2": ("gemma2", GEMMA | {"tie_word_embeddings": True, "final_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4-small": (
        "gemma4_text",
        {
            **GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
        },
    ),
    "gemma4-large": (
        "gemma4_text",
        {
            **GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35-moe": (
        "qwen3_5_moe_text",
        {
            **QWEN35,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
        },
    ),
    "phi3": ("phi3", {}),
    "phi4-mini": (
        "phi3",
        {
            "rope_parameters": LONG_ROPE,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 128,
        },
    ),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True}),
    "gpt-oss": ("gpt_oss", EXPERTS | {"sliding_window": 8, "max_position_embeddings": 131072}),
}


def error_of(path, model, adapter=None, **settings):
    got = logits_in_chunks(engine_for(path, **settings).runner, TOKENS, adapter=adapter)
    return relative_error(got, model(torch.tensor([TOKENS])).logits[0].detach().numpy())


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_architecture_equals_transformers(layout, tmp_path):
    family, settings = LAYOUTS[layout]
    model = random_model(family, **settings)
    path = write_gguf(tmp_path / "m.gguf", model)
    assert error_of(path, model, runner="fused") < 2e-5
    path = write_gguf(tmp_path / "q.gguf", model, [Type.Q4_0, Type.Q5_0, Type.MXFP4])
    assert error_of(path, model, runner="fused-gpu") < 2e-5


@pytest.mark.parametrize("kind", [*EXACT, Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_each_type_is_exact_and_about_as_small_as_the_file(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_PIECE", 1)  # as a large module is read
    model = random_model(**WIDE, num_hidden_layers=1)
    path = write_gguf(tmp_path / "m.gguf", model, [kind])
    assert error_of(path, model, runner="fused-gpu") < 2e-5
    assert error_of(path, model) < 0.04
    weights = engine_for(path).runner.backend.weights
    assert np.array_equal(weights.embedding.read(np.arange(331)), model.model.embed_tokens.weight)
    assert weights.nbytes < 1.1 * path.stat().st_size
    assert loaded_size(spec_for(path)) == pytest.approx(weights.nbytes, rel=0.07)


@pytest.mark.parametrize("kind", EXACT, ids=lambda kind: kind.name)
def test_the_estimate_for_a_gpu_is_what_the_torch_backend_holds(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(HostCpu, "compute_type", lambda *_: torch.float16)  # as a GPU's scales
    path = write_gguf(tmp_path / "m.gguf", random_model(**WIDE, num_hidden_layers=1), [kind])
    spec = spec_for(path)
    head = read_headers(spec.files, spec.config_json, on_gpu=True)["lm_head.weight"]
    held = buffer_bytes(engine_for(path, runner="fused-gpu").runner.backend.weights.head)
    assert head.size * head.bits / 8 == pytest.approx(held, rel=0.03)


@pytest.mark.parametrize("kind", [Type.Q4_1, Type.Q2_K, Type.Q3_K, Type.IQ4_XS], ids=str)
def test_a_rarer_type_goes_through_int8(kind, tmp_path):
    model = random_model(**WIDE, num_hidden_layers=1)
    path = write_gguf(tmp_path / "m.gguf", model, [kind])
    assert error_of(path, model, runner="fused-gpu") < 0.03


@pytest.mark.parametrize("runner", ["fused", "paged", "generic"])
@pytest.mark.parametrize("kinds", [EXACT, [Type.F16]], ids=["mixed", "F16"])
def test_types_mix_on_every_runner(kinds, runner, tmp_path):
    model = random_model(**WIDE, num_hidden_layers=1, tie_word_embeddings=True)
    path = write_gguf(tmp_path / "m.gguf", model, kinds)
    assert error_of(path, model, runner=runner) < (0.04 if kinds is EXACT else 2e-5)


def test_a_k_quant_whose_columns_the_converter_moved(tmp_path):
    heads = {"linear_num_value_heads": 8, "linear_value_head_dim": 32, "head_dim": 64}
    model = random_model("qwen3_5_text", **QWEN35 | WIDE | heads)
    path = write_gguf(tmp_path / "m.gguf", model, [Type.Q4_K])
    assert error_of(path, model, runner="fused-gpu") < 2e-5
    assert error_of(path, model) < 0.04


def test_blocks_that_only_guess_further_tokens_are_left_out(tmp_path):
    model = random_model()
    keys = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    tensors = {"blk.2.nextn.enorm.weight": np.ones(64, np.float32)}
    assert (
        error_of(write_gguf(tmp_path / "m.gguf", model, keys=keys, tensors=tensors), model) < 2e-5
    )


def test_chunks_and_the_disk_cache_change_no_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_SMALLEST_BYTES", 0)
    path = write_gguf(tmp_path / "m.gguf", random_model(**WIDE), EXACT)
    whole = logits_in_chunks(engine_for(path).runner, TOKENS)
    cached = engine_for(path).runner
    assert not cached.backend.weights.head.weights.flags.writeable  # so it is the mapped file
    assert np.array_equal(logits_in_chunks(cached, TOKENS, [1, 13, 2, 17]), whole)


def test_an_adapter_for_the_original_model_fits(tmp_path):
    model = random_model()
    path = write_gguf(tmp_path / "m.gguf", model, [Type.Q8_0])
    adapted = adapt(model, tmp_path / "lora", target_modules=["q_proj", "k_proj"])
    adapters = {"mine": str(tmp_path / "lora")}
    assert error_of(path, adapted, "mine", adapters=adapters, runner="fused-gpu") < 2e-5


def test_shards_are_read_from_the_name_of_any(tmp_path):
    model = random_model(**LAYOUTS["llama3"][1])
    write_gguf(tmp_path / "m.gguf", model, shard_tensors=8)
    assert error_of(tmp_path / "m-00002-of-00003.gguf", model) < 2e-5


@pytest.mark.parametrize(
    ("tensor", "values", "message"),
    [
        ("blk.0.ffn_up.weight", None, "lacks the tensor for model.layers.0.mlp.up_proj"),
        ("output_norm.weight", np.ones(32, np.float32), r"model.norm.weight .* has shape \[32\]"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tensor, values, message, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", random_model(), tensors={tensor: values})
    with pytest.raises(SetupError, match=message):
        engine_for(path)
