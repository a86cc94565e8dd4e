"""llama.cpp's architectures: what each is in transformers, and what it calls its tensors.

A table's entry is for a module, whose `weight` and `bias` keep their names, or for one tensor.
"""

from collections.abc import Mapping
from typing import NamedTuple

from serve_app.errors import SetupError
from serve_app.weights.gguf.metadata import Metadata

OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_LLAMA = {  # under `blk.N` there, and `model.layers.N` here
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
_QWEN3 = _LLAMA | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_EXPERTS = {  # `{}` is an expert's number
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_gate_up_exps": "mlp.experts.{}.gate_up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_QWEN35 = _QWEN3 | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
_SHARED_EXPERT = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = {
    **_QWEN3,
    **_GEMMA_NORMS,
    **{theirs: ours.removeprefix("mlp.") for theirs, ours in _EXPERTS.items()},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_PHI3 = _LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GPT_OSS = {
    **_LLAMA,
    **_EXPERTS,
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
}


class Architecture(NamedTuple):
    """One value of `general.architecture`."""

    model_type: str
    layer_names: Mapping[str, str] = _LLAMA
    pairs_neighbours: bool = False  # its RoPE does, so the rows of queries and keys are reordered
    norms_plus_one: bool = False


ARCHITECTURES = {
    "llama": Architecture("llama", pairs_neighbours=True),
    "smollm3": Architecture("smollm3", pairs_neighbours=True),
    "granite": Architecture("granite", pairs_neighbours=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", _QWEN3),
    "qwen3moe": Architecture("qwen3_moe", _QWEN3 | _EXPERTS),
    "qwen35": Architecture("qwen3_5_text", _QWEN35, norms_plus_one=True),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", _QWEN35 | _EXPERTS | _SHARED_EXPERT, norms_plus_one=True
    ),
    "gemma2": Architecture("gemma2", _LLAMA | _GEMMA_NORMS, norms_plus_one=True),
    "gemma3": Architecture("gemma3_text", _QWEN3 | _GEMMA_NORMS, norms_plus_one=True),
    "gemma4": Architecture("gemma4_text", _GEMMA4),
    "phi3": Architecture("phi3", _PHI3),
    "gpt-oss": Architecture("gpt_oss", _GPT_OSS),
}
_MIXTRAL = Architecture("mixtral", _LLAMA | _EXPERTS, pairs_neighbours=True)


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
    pooling = keys.get("pooling_type", int)
    if pooling or keys.get("attention.causal", bool) is False:
        raise SetupError("it embeds or reranks, and such models are read only as safetensors")
    experts = keys.get("expert_count", int)
    return _MIXTRAL if name == "llama" and experts else ARCHITECTURES[name], keys
