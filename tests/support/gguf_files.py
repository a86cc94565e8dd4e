"""Writing a transformers model as GGUF, as llama.cpp's converter does, with the `gguf` package."""

import json
import math

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from tests.support.gguf_blocks import quantize
from tests.support.models import TINY

ARCHITECTURES = {  # by `model_type`, where the two differ
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gpt_oss": "gpt-oss",
}
_RENAMED = {  # before the package's table is asked
    ".sinks": ".sinks.weight",
    ".layer_scalar": ".layer_scalar.weight",
    ".dt_bias": ".dt_proj.bias",
    ".router.scale": ".router.proj.scale",
    ".router.per_expert_scale": ".experts.down_proj.scale",
}


def random_model(family="llama", **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(TINY | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    return model.eval()


def write_gguf(path, model, kinds=(Type.F32,), keys=None, tensors=None, shard_tensors=0):
    """Matrices take `kinds` in turn, and the model's become what `gguf.dequantize` makes of them.

    `keys` and `tensors` are added or, with None, left out.
    """
    config = model.config
    name = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, name, split_max_tensors=shard_tensors)
    settings = {f"{name}.{key}": value for key, value in _settings(model).items()}
    for key, value in (settings | _tokenizer(config.vocab_size) | (keys or {})).items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif value is not None:
            is_count = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    stored = {key: (values, None) for key, values in _rope_tensors(model).items()}
    for index, (key, view) in enumerate(_views(model, name)):
        is_matrix = key.endswith("weight") and view.dim() > 1
        is_matrix &= "gate_inp" not in key and "conv1d" not in key
        kind = kinds[index % len(kinds)] if is_matrix else Type.F32
        places = _moved(key, torch.arange(view.numel()).view(view.shape), name, config)
        stored[key] = quantize(_changed(key, view.flatten()[places], name).numpy(), kind), kind
        if is_matrix:
            rounded = torch.tensor(gguf.dequantize(*stored[key])).flatten()
            view.copy_(rounded[places.flatten().argsort()].view(view.shape))
    stored |= {key: (values, None) for key, values in (tensors or {}).items()}
    for key, (values, kind) in stored.items():
        if values is not None:
            writer.add_tensor(key, np.ascontiguousarray(values), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tokenizer_keys(tokenizer, pre):
    """Of a byte-level one."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    ids = tokenizer.get_vocab()
    added = {t["id"]: 3 if t["special"] else 4 for t in spec["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [added.get(index, 1) for index in range(len(ids))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in spec["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def _views(model, name):
    """Each of the file's tensors, as a view of the model's own."""
    architecture = next(key for key, text in gguf.MODEL_ARCH_NAMES.items() if text == name)
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for key, tensor in model.state_dict().items():
        if key == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        if ".experts." not in key:
            for ending, renamed in _RENAMED.items():
                key = key.replace(ending, renamed)
            yield names.get_name(key, try_suffixes=(".weight", ".bias", ".scale")), tensor
            continue
        kind = "bias" if key.endswith("bias") else "weight"
        if name == "gpt-oss" and kind == "weight":
            tensor = tensor.transpose(1, 2)
        parts = {"gate_up" if "gate_up" in key else "down": tensor}
        if "gate_up" in key and name != "gemma4":
            halves = (tensor[:, 0::2], tensor[:, 1::2]) if name == "gpt-oss" else tensor.chunk(2, 1)
            parts = dict(zip(("gate", "up"), halves, strict=True))
        for part, view in parts.items():
            yield f"blk.{key.split('.')[2]}.ffn_{part}_exps.{kind}", view


def _moved(key, tensor, name, config):
    """With its rows, or its columns, in the file's order."""
    module = key.split(".")[2] if key.startswith("blk") else key
    if name in ("llama", "granite", "smollm3") and module in ("attn_q", "attn_k"):
        halves = tensor.unflatten(0, (-1, 2, _head_dim(config) // 2))
        return halves.transpose(1, 2).reshape(tensor.shape)
    if not name.startswith("qwen35"):
        return tensor

    def tiled(values):
        by_key_head = config.linear_num_value_heads // config.linear_num_key_heads
        grouped = values.unflatten(0, (config.linear_num_key_heads, by_key_head, -1))
        return grouped.transpose(0, 1).reshape(values.shape)

    if module in ("attn_qkv", "ssm_conv1d"):
        keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([tensor[:keys], tiled(tensor[keys:])]).squeeze()
    if module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return tiled(tensor)
    return tiled(tensor.T).T.contiguous() if module == "ssm_out" else tensor.squeeze()


def _changed(key, values, name):
    if key.endswith("ssm_a"):
        return -values.exp()
    is_plus_one = name.startswith(("gemma2", "gemma3", "qwen35")) and "ssm" not in key
    return values + 1 if is_plus_one and key.endswith("norm.weight") else values


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rope(config):
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def _settings(model):
    config = model.config
    if config.model_type == "gemma4_text":
        return _gemma4_settings(model)
    stated = config.to_dict()
    rope = _rope(config)
    is_stretched = rope["rope_type"] in ("linear", "yarn")
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": stated.get("intermediate_size"),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": stated.get("head_dim"),
        "attention.value_length": stated.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": stated.get("sliding_window"),
        "attention.scale": stated.get("attention_multiplier"),
        "embedding_scale": stated.get("embedding_multiplier"),
        "residual_scale": stated.get("residual_multiplier"),
        "logit_scale": stated.get("logits_scaling"),
        "attn_logit_softcapping": stated.get("attn_logit_softcapping"),
        "final_logit_softcapping": stated.get("final_logit_softcapping"),
        "expert_count": stated.get("num_local_experts") or stated.get("num_experts"),
        "expert_used_count": stated.get("num_experts_per_tok"),
        "expert_feed_forward_length": stated.get("moe_intermediate_size"),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(_head_dim(config) * rope.get("partial_rotary_factor", 1)),
        "rope.scaling.type": rope["rope_type"] if is_stretched else None,
        "rope.scaling.factor": rope["factor"] if is_stretched else None,
    }
    if config.model_type == "gpt_oss":
        settings["expert_feed_forward_length"] = config.intermediate_size
    if rope["rope_type"] in ("yarn", "longrope"):
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "longrope":
        trained = rope["original_max_position_embeddings"]
        stretch = math.log(config.max_position_embeddings / trained, trained)
        settings["rope.scaling.attn_factor"] = math.sqrt(1 + stretch)
    if config.model_type.startswith("qwen3_5"):
        settings |= _qwen35_settings(config, stated)
    return settings


def _qwen35_settings(config, stated):
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": config.layer_types.index("full_attention") + 1,
        "rope.dimension_sections": [*config.rope_parameters["mrope_section"], 0],
        "expert_shared_feed_forward_length": stated.get("shared_expert_intermediate_size"),
    }


def _gemma4_settings(model):
    config = model.config
    layers = model.model.layers
    local, full = (layers[index].self_attn.head_dim for index in (0, -1))
    widths = [getattr(getattr(la.self_attn, "k_proj", None), "out_features", 0) for la in layers]
    kv_heads = {
        la.self_attn.head_dim: n // la.self_attn.head_dim
        for la, n in zip(layers, widths, strict=True)
        if n
    }
    return {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "block_count": len(layers),
        "feed_forward_length": [layer.mlp.up_proj.out_features for layer in layers],
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [kv_heads[layer.self_attn.head_dim] for layer in layers],
        **{f"attention.{kind}_length": full for kind in ("key", "value")},
        **{f"attention.{kind}_length_swa": local for kind in ("key", "value")},
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind[0] == "s" for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "final_logit_softcapping": config.final_logit_softcapping,
        "expert_count": config.num_experts,
        "expert_used_count": config.top_k_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "rope.freq_base": float(_rope(config)["rope_theta"]),
        "rope.freq_base_swa": float(config.rope_parameters["sliding_attention"]["rope_theta"]),
        "rope.dimension_count": full,
        "rope.dimension_count_swa": local,
    }


def _rope_tensors(model):
    rope = _rope(model.config)
    if rope["rope_type"] == "longrope":
        factors = {kind: np.float32(rope[f"{kind}_factor"]) for kind in ("long", "short")}
        return {f"rope_factors_{kind}.weight": values for kind, values in factors.items()}
    if rope["rope_type"] == "proportional":
        turns = model.model.rotary_emb.full_attention_inv_freq.numpy() > 0
        return {"rope_freqs.weight": np.where(turns, 1, 1e30).astype(np.float32)}
    if rope["rope_type"] != "llama3":
        return {}
    slowed = model.model.rotary_emb.inv_freq
    plain = 1 / rope["rope_theta"] ** (torch.arange(len(slowed)) / len(slowed))
    return {"rope_freqs.weight": (plain / slowed).numpy()}


def _tokenizer(size):
    """SentencePiece's bytes, and some words."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581"]
    tokens += [f"w{index}" for index in range(size - len(tokens))]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * (size - 259),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
