"""The sizes of a model's weights, and of a KV cache in main memory. Sizes are in bytes."""

from collections.abc import Mapping
from typing import Any

from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError
from serve_app.planning.gpu_memory import GIB
from serve_app.weights.tensors import Header

_FLOAT_BITS = {"float32": 32, "float16": 16, "bfloat16": 16}
_ROUNDED_BITS = {"int4": (4.75, 5), "int8": (8.1875, 8.25), "fp8": (8, 8)}  # on a CPU, and a GPU
_MODEST_CACHE = 4 * GIB
_UNUSED_PARTS = {"audio_tower", "embed_audio", "mtp"}  # the last is a head that drafts tokens
# What a replica's process holds beside weights and cache, as `benchmarks.memory` measures it.
_RUNTIME = int(0.18 * GIB)
_RUNTIME_WITH_TORCH = int(0.46 * GIB)


def weight_bytes(
    config: EngineConfig, model_config: Mapping[str, Any], headers: Mapping[str, Header]
) -> int:
    """An estimate of what tensors take once they are loaded, given their config.json."""
    counted = {name: h for name, h in headers.items() if _UNUSED_PARTS.isdisjoint(name.split("."))}
    if model_config.get("tie_word_embeddings") and len(_tables(model_config, headers)) > 1:
        counted.pop("lm_head.weight", None)  # a copy of the embedding
    tables = _tables(model_config, counted)
    is_stored_quantized = any(h.float_type is None and len(h.shape) == 2 for h in headers.values())
    # Beside quantized layers, the embedding and the head have 8 bits. A GPU keeps them as floats.
    on_gpu = config.device != "cpu"
    has_int8_tables = not on_gpu and (is_stored_quantized or config.quantize != "none")
    bits = 0.0
    for name, header in counted.items():
        if header.float_type is None:
            bits += header.size * header.bits
        elif name in tables and has_int8_tables:
            bits += header.size * rounded_bits("int8", on_gpu)
        elif name not in tables and config.quantize != "none":
            bits += header.size * rounded_bits(config.quantize, on_gpu)
        else:
            bits += header.size * _float_bits(config, header)
    return int(bits / 8)


def tied_head_bytes(
    config: EngineConfig, model_config: Mapping[str, Any], headers: Mapping[str, Header]
) -> int:
    """On a CPU, transformers' runners pack a copy of an embedding that serves as the head too."""
    tables = _tables(model_config, headers)
    if len(tables) != 1 and not model_config.get("tie_word_embeddings"):
        return 0
    return weight_bytes(config, model_config, {name: headers[name] for name in sorted(tables)[:1]})


def rounded_bits(quantize: str, on_gpu: bool) -> float:
    """Of a weight that is quantized at load, with its share of its group's scale."""
    return _ROUNDED_BITS[quantize][on_gpu]


def replica_bytes(weights: int, imports_torch: bool) -> int:
    """What a replica on a CPU holds once it has loaded. Its KV cache then grows with use."""
    return weights + (_RUNTIME_WITH_TORCH if imports_torch else _RUNTIME)


def _tables(model_config: Mapping[str, Any], headers: Mapping[str, Header]) -> set[str]:
    """The embedding and the head."""
    language_model = model_config.get("text_config") or model_config
    vocabulary = language_model.get("vocab_size") or model_config.get("vocab_size")
    return {name for name, h in headers.items() if len(h.shape) == 2 and h.shape[0] == vocabulary}


def _float_bits(config: EngineConfig, header: Header) -> float:
    if config.dtype != "auto":
        return _FLOAT_BITS[config.dtype]
    return header.bits if config.device == "cpu" else 16


def stated_dtype(model_config: Mapping[str, Any]) -> str:
    """The type that the checkpoint names."""
    return str(model_config.get("dtype") or model_config.get("torch_dtype") or "float16")


def check_weights_fit(config: EngineConfig, needed: int, free: int) -> None:
    """Refuse a model before loading it would have the process killed."""
    if needed > free:
        advice = "choose a smaller model"
        if config.quantize != "int4":
            advice += ", or if it is stored as floats, try 'quantize: int4'"
        raise SetupError(
            f"its weights need {needed / GIB:.1f} GiB, but {free / GIB:.1f} are free; {advice}"
        )


def kv_block_count(config: EngineConfig, block_bytes: int, context_blocks: int, free: int) -> int:
    if config.kv_cache_gb:
        budget = int(config.kv_cache_gb * GIB)
    else:
        # Cached prefixes fill any budget in the end, so stay modest unless one context needs more.
        one_context = context_blocks * block_bytes
        wanted = max(one_context, min(config.max_batch * one_context, _MODEST_CACHE))
        budget = min(wanted, free // 2)
    if budget < block_bytes:
        raise SetupError(f"kv_cache_gb must be at least {block_bytes / GIB:.2g}, one block's size")
    return budget // block_bytes
