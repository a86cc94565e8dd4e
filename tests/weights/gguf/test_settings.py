from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from serve_app.errors import SetupError
from serve_app.plan import Machine, plan_model
from serve_app.weights.gguf.header import read_header
from tests.support.gguf_files import random_model, write_gguf
from tests.support.models import spec_for

ONES = np.ones(64, np.float32)
STRANGE = [
    None,
    0,
    1,
    3,
    -1,
    2**32 - 1,
    0.0,
    -2.5,
    1e30,
    float("nan"),
    True,
    "",
    "x",
    [1, 2],
    ["a"],
]


@pytest.fixture(scope="module")
def model():
    return random_model(num_hidden_layers=1)


def test_the_context_and_the_sampling_come_from_the_file(model, tmp_path):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    card = spec_for(write_gguf(tmp_path / "m.gguf", model, keys=keys)).card
    assert (card.max_context, card.vocabulary) == (256, 331)
    assert card.sampling_defaults == {"temperature": 0.6, "top_k": 20}


def test_a_count_may_be_stated_for_each_layer(model, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", model, keys={"llama.attention.head_count_kv": [2, 2]})
    assert spec_for(path).config_json["num_key_value_heads"] == 2


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture is 'mamba', and only llama, "),
        ({"general.type": "adapter"}, {}, "a GGUF adapter; name a PEFT folder"),
        ({"llama.pooling_type": 3}, {}, "it embeds or reranks"),
        ({"llama.block_count": None}, {}, "lacks 'llama.block_count'"),
        ({"llama.block_count": 10**9}, {}, "lacks the tensor for model.layers.999999999"),
        ({"llama.embedding_length": "wide"}, {}, "'llama.embedding_length' is not a whole number"),
        ({"llama.attention.head_count_kv": [1, 2]}, {}, "head_count_kv' is not a whole number"),
        ({"llama.attention.value_length": 8}, {}, "keys and values differ in width"),
        ({"llama.rope.dimension_count": 8}, {}, "RoPE turns 8 of a head's 16"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "RoPE scaling is 'dynamic'"),
        ({"llama.rope.scaling.yarn_log_multiplier": 0.1}, {}, "has 'yarn_log_multiplier'"),
        ({}, {"rope_freqs.weight": np.arange(8, 0, -1, np.float32)}, "not Llama 3's"),
        ({}, {"rope_freqs.weight": ONES}, "is not 8 positive numbers"),
        (
            {},
            {"blk.0.attn_q_norm.weight": ONES},
            "'blk.0.attn_q_norm.weight' is no part of a llama",
        ),
        ({}, {"blk.1.attn_norm.weight": ONES}, "'blk.1.attn_norm.weight' is no part of a llama"),
        ({}, {"v.blk.0.attn_q.weight": ONES}, "'v.blk.0.attn_q.weight' is no part of a llama"),
        ({}, {"output_norm.weight": ONES.astype(np.int32)}, "has tensors of I32"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer is of the kind 'bert'"),
        ({"tokenizer.ggml.model": "gpt2"}, {}, "pre-tokenizer is 'not stated'"),
        ({"tokenizer.ggml.eos_token_id": 331}, {}, "its eos token is 331, and it has 331 tokens"),
        ({"tokenizer.ggml.scores": [0.5]}, {}, "331 tokens, and scores has 1"),
    ],
)
def test_what_cannot_be_computed_exactly_is_refused(keys, tensors, message, model, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", model, keys=keys, tensors=tensors)
    with pytest.raises(SetupError, match=message):
        spec_for(path)


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_value_of_any_key_gives_a_plan_or_a_refusal(model, tmp_path, data):
    plain = tmp_path / "plain.gguf"
    with (plain if plain.exists() else write_gguf(plain, model)).open("rb") as file:
        names = sorted(read_header(file, plain.stat().st_size, "plain").metadata)
    names.remove("general.architecture")  # the writer sets it
    keys = data.draw(st.dictionaries(st.sampled_from(names), st.sampled_from(STRANGE), max_size=2))
    path = write_gguf(tmp_path / f"{len([*tmp_path.iterdir()])}.gguf", model, keys=keys)
    with suppress(SetupError):
        assert plan_model(spec_for(path), Machine(1 << 30)).fits
