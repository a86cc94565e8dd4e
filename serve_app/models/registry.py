"""Which family a config.json describes."""

from collections.abc import Callable, Mapping
from typing import Any

from serve_app.errors import UnsupportedError
from serve_app.models.bert import Bert, Roberta
from serve_app.models.gemma import Gemma2, Gemma3
from serve_app.models.gemma4 import Gemma4
from serve_app.models.gpt_bigcode import GptBigCode
from serve_app.models.gpt_oss import GptOss
from serve_app.models.granite import Granite, Granite4
from serve_app.models.graph import Graph
from serve_app.models.llama import Llama
from serve_app.models.mistral import Ministral3, Mistral
from serve_app.models.mixtral import Mixtral
from serve_app.models.ops import Family
from serve_app.models.phi3 import Phi3
from serve_app.models.qwen2 import Qwen2
from serve_app.models.qwen3 import Qwen3
from serve_app.models.qwen3_5 import Qwen35, Qwen35Moe
from serve_app.models.qwen3_moe import Qwen3Moe
from serve_app.models.smollm3 import SmolLM3
from serve_app.models.vision import TOWERS, WithImages

FAMILIES: dict[str, Callable[[Mapping[str, Any]], Family]] = {  # by `model_type`
    "llama": Llama,
    "mistral": Mistral,
    "ministral3": Ministral3,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "phi3": Phi3,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoehybrid": Granite4,
    "smollm3": SmolLM3,
    "gpt_bigcode": GptBigCode,
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
# Microsoft's checkpoints name a copy of what is now in transformers.
_UPSTREAMED_CODE = ("modeling_phi3.Phi3ForCausalLM",)


def family_for(config: Mapping[str, Any], generates: bool = True) -> Family:
    """Raises UnsupportedError for anything that the ops would not compute exactly."""
    tower = TOWERS.get(config.get("model_type", "")) if generates else None
    try:
        family = _text_family(tower.text_config(config) if tower else config)
        if tower:
            family = WithImages(family, tower.layout(config))
    except KeyError as error:
        raise UnsupportedError(f"config.json lacks {error}") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise UnsupportedError(f"config.json has a value that makes no sense: {error}") from None
    own_code = config.get("auto_map") or {}
    if own_code and not str(own_code.get("AutoModelForCausalLM")).endswith(_UPSTREAMED_CODE):
        raise UnsupportedError("the checkpoint has model code of its own")
    Graph(family, generates)  # refuses sizes that an op cannot take
    return family


def _text_family(config: Mapping[str, Any]) -> Family:
    model_type = config.get("model_type")
    if model_type not in FAMILIES:
        raise UnsupportedError(f"it serves {', '.join(FAMILIES)}, not {model_type!r}")
    bidirectional = config.get("use_bidirectional_attention")
    if config.get("is_causal") is False or (bidirectional and bidirectional != "vision"):
        raise UnsupportedError("it is a decoder whose tokens see later ones")
    return FAMILIES[model_type](config)
