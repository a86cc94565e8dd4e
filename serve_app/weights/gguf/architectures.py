"""llama.cpp's architectures: what each is in transformers, and what it calls its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from serve_app.errors import SetupError
from serve_app.weights.gguf.metadata import Metadata

MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {  # under `blk.N` there, and `model.layers.N` here. `{}` is an expert's number
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_PHI3 = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GPT_OSS = {
    "attn_sinks": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
}


@dataclass(frozen=True)
class Architecture:
    """One value of `general.architecture`."""

    model_type: str
    class_name: str
    layer_modules: Mapping[str, str] = field(default_factory=lambda: _LAYER)
    settings: Callable[[Metadata], dict[str, Any]] = lambda keys: {}  # beyond Llama's
    pairs_neighbours: bool = False  # RoPE does, so the rows of queries and keys are reordered
    norm_offset: float = 0.0  # what the file has added to its norms


def _granite(keys: Metadata) -> dict[str, Any]:
    if keys.get("rope.scaling.finetuned", bool) is False:  # which there means no RoPE at all
        raise SetupError("it is a Granite with no RoPE, which is read only as safetensors")
    return {
        "attention_multiplier": keys.need("attention.scale", float),
        "embedding_multiplier": keys.need("embedding_scale", float),
        "residual_multiplier": keys.need("residual_scale", float),
        "logits_scaling": keys.need("logit_scale", float),
    }


def _gemma(keys: Metadata, layers_of_27b: int) -> dict[str, Any]:
    """No key has attention's scale. llama.cpp, too, tells it by the model's size."""
    scalar = keys.size("attention.key_length")
    if keys.size("block_count") == layers_of_27b:
        scalar = keys.size("embedding_length") // keys.size("attention.head_count")
    return {
        "query_pre_attn_scalar": scalar,
        "sliding_window": keys.size("attention.sliding_window"),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float),
    }


def _gemma3(keys: Metadata) -> dict[str, Any]:
    return _gemma(keys, layers_of_27b=62) | {
        "rope_local_base_freq": keys.get("rope.freq_base_swa", float) or 10_000.0,
        "sliding_window_pattern": keys.get("attention.sliding_window_pattern", int) or 6,
    }


def _window(keys: Metadata) -> dict[str, Any]:
    return {"sliding_window": keys.get("attention.sliding_window", int) or None}


def _experts(keys: Metadata) -> dict[str, Any]:
    return {
        "num_local_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
    }


def _qwen3_moe(keys: Metadata) -> dict[str, Any]:
    inner = keys.size("expert_feed_forward_length")
    return _experts(keys) | {"moe_intermediate_size": inner, "norm_topk_prob": True}


ARCHITECTURES = {
    "llama": Architecture("llama", "LlamaForCausalLM", pairs_neighbours=True),
    "smollm3": Architecture("smollm3", "SmolLM3ForCausalLM", pairs_neighbours=True),
    "granite": Architecture("granite", "GraniteForCausalLM", _LAYER, _granite, True),
    "qwen2": Architecture("qwen2", "Qwen2ForCausalLM"),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", _LAYER | _HEAD_NORMS),
    "qwen3moe": Architecture(
        "qwen3_moe", "Qwen3MoeForCausalLM", _LAYER | _HEAD_NORMS | _EXPERTS, _qwen3_moe
    ),
    "gemma2": Architecture(
        "gemma2", "Gemma2ForCausalLM", _LAYER | _GEMMA, lambda keys: _gemma(keys, 46), norm_offset=1
    ),
    "gemma3": Architecture(
        "gemma3_text", "Gemma3ForCausalLM", _LAYER | _HEAD_NORMS | _GEMMA, _gemma3, norm_offset=1
    ),
    "phi3": Architecture("phi3", "Phi3ForCausalLM", _LAYER | _PHI3, _window),
    "gpt-oss": Architecture(
        "gpt_oss",
        "GptOssForCausalLM",
        _LAYER | _EXPERTS | _GPT_OSS,
        lambda keys: _experts(keys) | _window(keys),
    ),
}
_MIXTRAL = Architecture("mixtral", "MixtralForCausalLM", _LAYER | _EXPERTS, _experts, True)


def architecture_of(metadata: Metadata) -> tuple[Architecture, Metadata]:
    """With its own keys."""
    if metadata.get("general.type", str) == "adapter":
        raise SetupError("it is a GGUF adapter; name a PEFT folder in 'adapters' instead")
    name = metadata.need("general.architecture", str)
    if name not in ARCHITECTURES:
        raise SetupError(
            f"its GGUF architecture is {name[:60]!r}, and only {', '.join(ARCHITECTURES)} are "
            "read; use the model's safetensors"
        )
    keys = metadata.under(name)
    if keys.get("pooling_type", int) or keys.get("attention.causal", bool) is False:
        raise SetupError("it embeds or reranks, and such models are read only as safetensors")
    is_mixtral = name == "llama" and keys.get("expert_count", int)
    return _MIXTRAL if is_mixtral else ARCHITECTURES[name], keys
