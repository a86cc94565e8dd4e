"""The settings of a tiny model of each family in `models/`, with all that sets it apart."""

WINDOW = {"use_sliding_window": True, "sliding_window": 9}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 3.0,
}
DENSE = {"num_local_experts": 0, "shared_intermediate_size": 64, "layer_types": ["attention"] * 2}
MULTI_QUERY = {"num_attention_heads": 2, "num_key_value_heads": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
GEMMA = {"head_dim": 24, "sliding_window": 9, "query_pre_attn_scalar": 20}
GEMMA_4 = {
    "head_dim": 16,
    "global_head_dim": 48,
    "sliding_window": 9,
    "final_logit_softcapping": 5.0,
    "vocab_size_per_layer_input": 331,
}
LARGE_GEMMA_4 = {
    **GEMMA_4,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
QWEN_3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 2, 1],
    },
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}


def long_rope(trained, pairs=8, **more):
    """A Phi-3's, whose context was `trained` before it was stretched."""
    factors = {
        "short_factor": [1 + pair / 10 for pair in range(pairs)],
        "long_factor": [2.0 + pair for pair in range(pairs)],
    }
    return {
        "original_max_position_embeddings": trained,
        "rope_parameters": {"rope_type": "longrope", **factors, **more},
    }


LAYOUTS = {
    "llama": {},
    "mistral": {"sliding_window": 21},
    "ministral3": {
        "head_dim": 24,
        "rope_parameters": {
            **YARN,
            "rope_theta": 500.0,
            "mscale": 1.0,
            "mscale_all_dim": 0.5,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "mixtral": EXPERTS,
    "qwen2": {**WINDOW, "max_window_layers": 1},
    "qwen3": {"head_dim": 24},
    "qwen3_moe": {**EXPERTS, "moe_intermediate_size": 40, "head_dim": 24, "norm_topk_prob": True},
    "qwen3_5_text": QWEN_3_5,
    "qwen3_5_moe_text": {
        **QWEN_3_5,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 40,
    },
    "gemma2": {**GEMMA, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {
        **GEMMA,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
        },
    },
    "gemma4_text": {  # as the small ones
        **GEMMA_4,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 12,
    },
    "phi3": {"sliding_window": 21, **long_rope(30, pairs=6, partial_rotary_factor=0.75)},
    "gpt_oss": {**EXPERTS, "head_dim": 16, "sliding_window": 9, "swiglu_limit": 0.8},
    "granite": MULTIPLIERS,
    "granitemoehybrid": {**MULTIPLIERS, **DENSE, "position_embedding_type": "rope"},
    "smollm3": {**WINDOW, "no_rope_layer_interval": 2},
    "gpt_bigcode": MULTI_QUERY,
}
