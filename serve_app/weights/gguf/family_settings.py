"""The keys of config.json that a family has beyond Llama's, or reads in another way."""

from collections.abc import Callable
from typing import Any

import numpy as np

from serve_app.errors import SetupError
from serve_app.weights.gguf.contents import Contents

Settings = dict[str, Any]

_STILL = 1e20  # a divisor of a RoPE frequency from which on the pair does not turn


def _granite(contents: Contents) -> Settings:
    keys = contents.keys
    if keys.get("rope.scaling.finetuned", bool) is False:  # which there means no RoPE at all
        raise SetupError("it is a Granite with no RoPE, which is read only as safetensors")
    return {
        "attention_multiplier": keys.need("attention.scale", float),
        "embedding_multiplier": keys.need("embedding_scale", float),
        "residual_multiplier": keys.need("residual_scale", float),
        "logits_scaling": keys.need("logit_scale", float),
    }


def _window(contents: Contents) -> Settings:
    return {"sliding_window": contents.keys.get("attention.sliding_window", int) or None}


def _experts(contents: Contents) -> Settings:
    return {
        "num_local_experts": contents.keys.size("expert_count"),
        "num_experts_per_tok": contents.keys.size("expert_used_count"),
    }


def _qwen_experts(contents: Contents) -> Settings:
    inner = contents.keys.size("expert_feed_forward_length")
    return {
        "num_experts": contents.keys.size("expert_count"),
        "num_experts_per_tok": contents.keys.size("expert_used_count"),
        "moe_intermediate_size": inner,
        "intermediate_size": inner,  # no layer has a plain MLP, and some files state no width
        "norm_topk_prob": True,
    }


def _qwen35(contents: Contents) -> Settings:
    keys = contents.keys
    key_heads = keys.size("ssm.group_count")
    value_heads = keys.size("ssm.time_step_rank")
    if value_heads % key_heads:
        raise SetupError(f"its {value_heads} value heads cannot share {key_heads} key heads")
    return {
        "full_attention_interval": keys.get("full_attention_interval", int) or 4,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
    }


def _qwen35_moe(contents: Contents) -> Settings:
    shared = contents.keys.size("expert_shared_feed_forward_length")
    return _qwen35(contents) | _qwen_experts(contents) | {"shared_expert_intermediate_size": shared}


def _gemma(contents: Contents, layers_of_27b: int) -> Settings:
    """No key has attention's scale. llama.cpp, too, tells it by the model's size."""
    keys = contents.keys
    scalar = keys.size("attention.key_length")
    if contents.layers == layers_of_27b:
        scalar = keys.size("embedding_length") // keys.size("attention.head_count")
    return {
        "query_pre_attn_scalar": scalar,
        "sliding_window": keys.size("attention.sliding_window"),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float),
    }


def _gemma3(contents: Contents) -> Settings:
    return _gemma(contents, layers_of_27b=62) | {
        "rope_local_base_freq": contents.keys.get("rope.freq_base_swa", float) or 10_000.0,
        "sliding_window_pattern": contents.keys.get("attention.sliding_window_pattern", int) or 6,
    }


def _gemma4(contents: Contents) -> Settings:
    """Its layers differ, and so several keys are lists. The tensors' shapes check the rest."""
    keys = contents.keys
    slides = keys.for_each_layer("attention.sliding_window_pattern", contents.layers)
    kv_heads = keys.for_each_layer("attention.head_count_kv", contents.layers)
    inner = keys.for_each_layer("feed_forward_length", contents.layers)
    if slides[-1] or not slides[0]:
        raise SetupError("its first layer must have a sliding window, and its last none")
    first_full = slides.index(0)
    has_values = f"model.layers.{first_full}.self_attn.v_proj.weight" in contents.tensors
    experts = keys.get("expert_count", int)
    return {
        "layer_types": ["sliding_attention" if own else "full_attention" for own in slides],
        "sliding_window": keys.size("attention.sliding_window"),
        "head_dim": keys.size("attention.key_length_swa"),
        "global_head_dim": keys.size("attention.key_length"),
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int) or 0,
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int) or 0,
        "vocab_size_per_layer_input": contents.vocabulary_size,
        "enable_moe_block": bool(experts),
        "num_experts": experts,
        "top_k_experts": experts and keys.size("expert_used_count"),
        "moe_intermediate_size": experts and keys.size("expert_feed_forward_length"),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float),
        "rope_parameters": _gemma4_rope(contents),
    }


def _gemma4_rope(contents: Contents) -> Settings:
    keys = contents.keys
    divisors = contents.rope_factors.get("rope_freqs.weight", np.empty(0))
    turning = int((divisors == 1).sum())
    is_whole = 2 * len(divisors) == keys.size("attention.key_length")
    if not (is_whole and (divisors[turning:] > _STILL).all()) or keys.under("rope.scaling").names:
        raise SetupError("its RoPE is not Gemma 4's; use the model's safetensors")
    return {
        "sliding_attention": {
            "rope_type": "default",
            "rope_theta": keys.get("rope.freq_base_swa", float) or 10_000.0,
        },
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": keys.need("rope.freq_base", float),
            "partial_rotary_factor": turning / len(divisors),
        },
    }


FAMILY_SETTINGS: dict[str, Callable[[Contents], Settings]] = {  # by `model_type`
    "granite": _granite,
    "mixtral": _experts,
    "qwen3_moe": _qwen_experts,
    "qwen3_5_text": _qwen35,
    "qwen3_5_moe_text": _qwen35_moe,
    "gemma2": lambda contents: _gemma(contents, layers_of_27b=46),
    "gemma3_text": _gemma3,
    "gemma4_text": _gemma4,
    "phi3": _window,
    "gpt_oss": lambda contents: _experts(contents) | _window(contents),
}
