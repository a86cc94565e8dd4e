"""GET /api/version, /api/tags and /api/ps, and POST /api/show."""

import asyncio
import hashlib
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from starlette.requests import Request as HttpRequest

from serve_app.errors import RequestError
from serve_app.protocols.http import read_body
from serve_app.protocols.ollama.schema import ModelBody, tagged
from serve_app.protocols.wire import Json
from serve_app.service import Service
from serve_app.service.served import Spec
from serve_app.types import Chat, ModelCard, Text
from serve_app.weights.summary import WeightsSummary, summarize

_API_VERSION = "0.24.0"  # Ollama's, since clients decide by it which fields they may send
_FOREVER = timedelta(days=36500)
_USUAL_IDLE_S = 300
_FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_OPTION_NAMES = {"repetition_penalty": "repeat_penalty"}
_SHAPE_KEYS = {  # GGUF's for config.json's
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
}


async def version(service: Service, http: HttpRequest) -> Json:
    return {"version": _API_VERSION}


async def list_models(service: Service, http: HttpRequest) -> Json:
    return {"models": [await _entry(service, card) for card in service.cards.values()]}


async def list_loaded(service: Service, http: HttpRequest) -> Json:
    loaded = []
    for name, report in (await service.status())["models"].items():
        if report["state"] == "ready":
            card = service.cards[name]
            spec = service.spec(name)
            entry = await _entry(service, card)
            entry["size_vram"] = 0 if spec.config.compute_device == "cpu" else entry["size"]
            entry["expires_at"] = (datetime.now(UTC) + _idle_time(spec)).isoformat()
            loaded.append(entry | {"context_length": card.max_context})
    return {"models": loaded}


async def show(service: Service, http: HttpRequest) -> Json:
    card = (await read_body(http, ModelBody)).card(service, task=None)
    spec = service.spec(card.name)
    weights = await asyncio.to_thread(summarize, spec.files)
    template = (await service.tokenizers.info(card.base))["chat_template"] or ""
    defaults = card.sampling_defaults.items()
    return {
        "modified_at": _modified_at(weights),
        "template": template.get("default", "") if isinstance(template, dict) else template,
        "parameters": "\n".join(f"{_OPTION_NAMES.get(k, k)} {value}" for k, value in defaults),
        "details": _details(card, spec, weights),
        "model_info": _model_info(card, spec, weights),
        "capabilities": await _capabilities(service, card),
    }


async def _entry(service: Service, card: ModelCard) -> Json:
    spec = service.spec(card.name)
    weights = await asyncio.to_thread(summarize, spec.files)
    identity = repr([spec.files, spec.adapters.get(card.name), spec.config.quantize])
    return {
        "name": tagged(card.name),
        "model": tagged(card.name),
        "modified_at": _modified_at(weights),
        "size": weights.size,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": _details(card, spec, weights),
    }


def _details(card: ModelCard, spec: Spec, weights: WeightsSummary) -> Json:
    count = weights.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    return {
        "parent_model": tagged(card.base) if card.adapter else "",
        "format": weights.format,
        "family": _family(spec),
        "families": [_family(spec)],
        "parameter_size": size if count else "",
        "quantization_level": _quantization(spec, weights),
    }


def _model_info(card: ModelCard, spec: Spec, weights: WeightsSummary) -> Json:
    stated = {**spec.config_json, **(spec.config_json.get("text_config") or {})}
    shape = {theirs: stated[ours] for theirs, ours in _SHAPE_KEYS.items() if ours in stated}
    shape |= {"context_length": card.max_context, "vocab_size": card.vocabulary}
    if card.task == "embed":
        shape["embedding_length"] = card.dimensions
    general: Json = {"general.architecture": _family(spec), "general.basename": card.name}
    if weights.parameters:
        general["general.parameter_count"] = weights.parameters
    return general | {f"{_family(spec)}.{key}": value for key, value in shape.items()}


async def _capabilities(service: Service, card: ModelCard) -> list[str]:
    if card.task != "generate":
        return ["embedding"] if card.task == "embed" else []
    found = ["completion", "tools"]  # a model with no tool format of its own gets ours
    if "vision_config" in service.spec(card.name).config_json:
        found.append("vision")
    # The tokenizer is tried, so that these cannot disagree with what a request would get.
    with suppress(RequestError):
        await service.tokenizers.encode(card.base, Text("a", suffix="b"), None)
        found.append("insert")
    with suppress(RequestError):
        greeting = Chat([{"role": "user", "content": "a"}])
        if (await service.tokenizers.encode(card.base, greeting, None)).markup.reasoning_format:
            found.append("thinking")
    return found


def _family(spec: Spec) -> str:
    return str(spec.config_json.get("model_type", "unknown"))


def _quantization(spec: Spec, weights: WeightsSummary) -> str:
    """As it is served, which may be less than it is stored."""
    if spec.config.quantize != "none":
        return spec.config.quantize.upper()
    if weights.format == "gguf":
        return weights.quantization
    if method := (spec.config_json.get("quantization_config") or {}).get("quant_method"):
        return str(method).upper()
    stored = spec.config_json.get("dtype") or spec.config_json.get("torch_dtype")
    return _FLOAT_TYPES.get(spec.config.dtype) or _FLOAT_TYPES.get(str(stored), "")


def _modified_at(weights: WeightsSummary) -> str:
    return datetime.fromtimestamp(weights.modified_at, UTC).isoformat()


def _idle_time(spec: Spec) -> timedelta:
    """How long the model would stay, if it fell idle now."""
    scaling = spec.config.autoscaling
    if scaling.get("min_replicas") != 0:
        return _FOREVER
    delay_s = scaling.get("downscale_to_zero_delay_s") or scaling.get("downscale_delay_s")
    return timedelta(seconds=min(float(delay_s or _USUAL_IDLE_S), _FOREVER.total_seconds()))
