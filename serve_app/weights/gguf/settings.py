"""config.json and generation_config.json, from a GGUF header."""

from typing import Any

from serve_app.errors import SetupError
from serve_app.weights.gguf.contents import Contents
from serve_app.weights.gguf.family_settings import FAMILY_SETTINGS
from serve_app.weights.gguf.metadata import Metadata
from serve_app.weights.gguf.rope import rope_scaling
from serve_app.weights.gguf.vocabulary import Vocabulary

_PARTLY_TURNING = ("phi3", "qwen3_5_text", "qwen3_5_moe_text")
_SAMPLING_KEYS = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}


def model_config(contents: Contents, vocabulary: Vocabulary) -> dict[str, Any]:
    keys = contents.keys
    model_type = contents.architecture.model_type
    rows = contents.vocabulary_size
    if rows < len(vocabulary.tokens):
        raise SetupError(f"it has {len(vocabulary.tokens)} tokens, and embeddings for {rows}")
    width = keys.size("embedding_length")
    heads = keys.size("attention.head_count")
    head_dim = keys.get("attention.key_length", int) or width // heads
    if not head_dim or (keys.get("attention.value_length", int) or head_dim) != head_dim:
        raise SetupError("its keys and values differ in width, or have none")
    config = {
        "model_type": model_type,
        "vocab_size": rows,
        "hidden_size": width,
        "num_hidden_layers": contents.layers,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.need("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "lm_head.weight" not in contents.tensors,
        "attention_bias": "model.layers.0.self_attn.q_proj.bias" in contents.tensors,
        "mlp_bias": "model.layers.0.mlp.down_proj.bias" in contents.tensors,
        "bos_token_id": vocabulary.special_id("bos"),
        "eos_token_id": vocabulary.end_tokens(),
        "pad_token_id": None,
        "dtype": "bfloat16",  # for a GPU: what these families were trained in
    }
    if model_type in FAMILY_SETTINGS:
        config |= FAMILY_SETTINGS[model_type](contents)
    if "intermediate_size" not in config:
        config["intermediate_size"] = keys.size("feed_forward_length")
    if "num_key_value_heads" not in config:
        config["num_key_value_heads"] = keys.get("attention.head_count_kv", int) or heads
    if "rope_parameters" not in config:
        config |= _rope(contents, head_dim)
    return config


def generation_config(metadata: Metadata) -> dict[str, Any]:
    sampling = metadata.under("general.sampling")
    stated = {ours: sampling.get(theirs, kind) for theirs, (ours, kind) in _SAMPLING_KEYS.items()}
    settings = {key: value for key, value in stated.items() if value is not None}
    return {"do_sample": True, **settings} if settings else {}


def _rope(contents: Contents, head_dim: int) -> dict[str, Any]:
    keys = contents.keys
    model_type = contents.architecture.model_type
    base = keys.get("rope.freq_base", float) or 10_000.0
    turning = keys.get("rope.dimension_count", int) or head_dim
    is_known = turning == head_dim or (turning < head_dim and model_type in _PARTLY_TURNING)
    if base <= 1 or not is_known:
        raise SetupError(f"its RoPE turns {turning} of a head's {head_dim}, with a base of {base}")
    scaling = rope_scaling(keys, contents.rope_factors, base, turning)
    if scaling and model_type == "gpt_oss":
        scaling["truncate"] = False  # as its config.json has it; no key says so
    rope: dict[str, Any] = {"rope_theta": base, "rope_scaling": scaling}
    if model_type in _PARTLY_TURNING:
        rope["partial_rotary_factor"] = turning / head_dim
    if model_type == "phi3":
        trained = keys.get("rope.scaling.original_context_length", int)
        rope["original_max_position_embeddings"] = trained or keys.size("context_length")
    elif scaling and scaling["rope_type"] == "longrope":
        raise SetupError("it has LongRoPE, which is read only for phi3; use its safetensors")
    return rope
