import json

import pytest

from serve_app.description import describe_model
from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError
from tests.support.models import TINY


def describe(folder, config, **settings):
    (folder / "config.json").write_text(json.dumps(config))
    return describe_model(EngineConfig(str(folder), **settings))


def test_a_language_models_default_end_token_hides_none_of_the_whole_models(tmp_path):
    config = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": {}}
    assert describe(tmp_path, config).card.end_tokens == {1, 106}


def test_a_format_is_refused_with_no_weights_at_hand(tmp_path):
    config = TINY | {"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}
    with pytest.raises(SetupError, match="its weights are hqq; use the original weights, or"):
        describe(tmp_path, config)


def test_yarn_allows_a_longer_context_than_max_position_embeddings(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = TINY | {"model_type": "qwen3", "max_position_embeddings": 40960, "rope_scaling": yarn}
    assert describe(tmp_path, config).card.max_context == 40960
    assert describe(tmp_path, config, max_context=131072).card.max_context == 131072
    with pytest.raises(SetupError, match="max_context is 131073, above its 131072"):
        describe(tmp_path, config, max_context=131073)
    with pytest.raises(SetupError, match="above its 40960"):
        describe(tmp_path, config | {"rope_scaling": None}, max_context=131072)


def test_a_draft_computes_as_its_target_does_but_has_no_runner_or_draft_of_its_own(tmp_path):
    settings = {"quantize": "int4", "runner": "paged", "max_context": 99, "draft": str(tmp_path)}
    draft = describe(tmp_path, TINY | {"model_type": "llama"}, **settings).draft
    config = draft.engine_config
    assert (config.quantize, config.runner, config.draft) == ("int4", None, None)
    assert draft.card.max_context == 99
