"""Models that are split over ranks, against transformers and the tools that quantized them."""

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from serve_app.backends.torch import parallel
from serve_app.errors import SetupError
from serve_app.plan import usable_runners
from serve_app.weights.gguf import files
from tests.support.families import LARGE_GEMMA_4, LAYOUTS, QWEN_3_5
from tests.support.formats import shared
from tests.support.gguf_files import random_model, write_gguf
from tests.support.models import (
    GPTQ,
    adapt,
    engine_for,
    gptq_expected,
    logits_in_chunks,
    relative_error,
    spec_for,
    tiny_model,
)
from tests.support.thread_ranks import ThreadCollectives

TOKENS = np.random.default_rng(0).integers(3, 331, 40).tolist()
SMALL = {"max_batch": 2, "kv_cache_gb": 0.01, "threads": 1}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 1}
VARIANTS = {
    **{family: (2, {"family": family, **layout}) for family, layout in LAYOUTS.items()},
    "gemma4, as the large ones": (2, {"family": "gemma4_text", **LARGE_GEMMA_4}),
    "fewer KV heads than ranks": (4, {"attention_bias": True, "mlp_bias": True}),
    "tied, with two KV heads each": (
        2,
        {"tie_word_embeddings": True, "num_attention_heads": 8, "num_key_value_heads": 4},
    ),
    "three unequal parts": (
        3,
        {
            "hidden_size": 60,
            "intermediate_size": 77,
            "num_attention_heads": 6,
            "num_key_value_heads": 3,
        },
    ),
}


@pytest.fixture(autouse=True)
def _own_gguf_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "cache_folder", lambda kind: tmp_path / kind)


def split_runner(folder, ranks, **settings):
    return engine_for(
        folder, device="cpu", gpu=ranks, tensor_parallel=True, **SMALL, **settings
    ).runner


def logits_on_ranks(folder, ranks, tokens, adapter=None, **settings):
    def work():
        runner = split_runner(folder, ranks, **settings)
        return logits_in_chunks(runner, tokens, [len(tokens) - 1, 1], adapter)

    first, *others = ThreadCollectives(ranks).run(work)
    assert all(np.array_equal(first, other) for other in others)
    return first


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_gives_transformers_logits(variant, tmp_path):
    ranks, layout = VARIANTS[variant]
    want = tiny_model(tmp_path, **layout)(torch.tensor([TOKENS])).logits[0].detach()
    np.testing.assert_allclose(logits_on_ranks(tmp_path, ranks, TOKENS), want, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, 2) for name in GPTQ] + [("llama-4bit-g32-act-asym-v2", 4)],
)
def test_gptq_gives_its_tools_logits(name, ranks):
    tokens, want = gptq_expected(GPTQ[name])
    np.testing.assert_allclose(logits_on_ranks(GPTQ[name], ranks, tokens), want, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "awq-gemm-g128",
        "ct-fp8-dynamic",
        "ct-w4a16-g128-actorder",
        "ct-w8a8-int8",
        "fp8-block",
        "gpt-oss-mxfp4",
        "qwen3-moe-awq",
    ],
)
def test_so_do_other_formats(name):
    tokens, want = gptq_expected(shared(name))
    np.testing.assert_allclose(logits_on_ranks(shared(name), 2, tokens), want, atol=1e-4)


@pytest.mark.parametrize(
    ("layout", "kinds"),
    [
        (WIDE, [Type.Q4_K, Type.Q6_K, Type.Q5_0, Type.Q8_0, Type.Q5_K]),
        ({"family": "qwen3_5_text", **QWEN_3_5, "head_dim": 32}, [Type.Q8_0]),
    ],
    ids=["k-quants", "columns in another order"],
)
def test_so_does_gguf(layout, kinds, tmp_path):
    model = random_model(**layout)
    path = write_gguf(tmp_path / "a.gguf", model, kinds)
    want = model(torch.tensor([TOKENS])).logits[0]
    assert relative_error(logits_on_ranks(path, 2, TOKENS), want) < 1e-4


def test_groups_that_ranks_cannot_share_are_refused_before_they_start(tmp_path, monkeypatch):
    monkeypatch.delattr(parallel, "Followers")
    path = write_gguf(tmp_path / "a.gguf", random_model(**WIDE), [Type.Q4_K])
    problem = (
        r"^4 ranks cannot share model.layers.0.self_attn.o_proj: "
        r"its Q4_K weights come in groups of 256 inputs, and a part has 128 of its 512$"
    )
    with pytest.raises(SetupError, match=problem):
        split_runner(path, 4)


@pytest.mark.parametrize(("family", "ranks"), [("llama", 4), ("phi3", 2)])
def test_an_adapter_gives_pefts_logits(family, ranks, tmp_path):
    adapted = adapt(tiny_model(tmp_path, family), tmp_path / "a", target_modules="all-linear")
    want = adapted(torch.tensor([TOKENS])).logits[0].detach()
    got = logits_on_ranks(tmp_path, ranks, TOKENS, "a", adapters={"a": str(tmp_path / "a")})
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_an_adapter_follows_the_order_that_act_order_gives_an_mlp(tmp_path):
    folder = GPTQ["llama-4bit-g32-act-asym-v2"]
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    adapt(
        transformers.AutoModelForCausalLM.from_config(config), tmp_path, target_modules="all-linear"
    )
    tokens, without = gptq_expected(folder)
    adapters = {"a": str(tmp_path)}
    whole = engine_for(folder, runner="fused-gpu", adapters=adapters, **SMALL).runner
    want = logits_in_chunks(whole, tokens, adapter="a")
    assert np.abs(want - without).max() > 0.01
    got = logits_on_ranks(folder, 2, tokens, "a", adapters=adapters)
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize(("family", "ranks"), [("llama", 2), ("llama", 4), ("mixtral", 2)])
def test_a_layer_has_two_all_reduces_and_a_step_one_gather(family, ranks, tmp_path):
    def work():
        runner = split_runner(tmp_path, ranks)
        before = len(collectives.calls)
        logits_in_chunks(runner, TOKENS)
        return collectives.calls[before:]

    tiny_model(tmp_path, family, **LAYOUTS[family], num_hidden_layers=3)
    collectives = ThreadCollectives(ranks)
    assert collectives.run(work)[0] == ["all_reduce"] * 2 * 3 + ["all_gather"]


@pytest.mark.parametrize(
    ("layout", "ranks", "message"),
    [
        ({}, 3, "3 ranks cannot share its 4 attention heads; choose another 'gpu', or leave"),
        (
            {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3},
            2,
            "2 ranks cannot share its 3 KV heads",
        ),
        ({"family": "qwen3_5_text", **QWEN_3_5}, 4, "cannot share its 2 linear attention heads"),
        ({"family": "gpt2"}, 2, "not 'gpt2'; no other has 'tensor_parallel'"),
    ],
)
def test_what_ranks_cannot_share_is_refused_without_weights(layout, ranks, message, tmp_path):
    tiny_model(tmp_path, **layout)
    (tmp_path / "model.safetensors").unlink()
    spec = spec_for(tmp_path, gpu=ranks, tensor_parallel=True)
    with pytest.raises(SetupError, match=message):
        usable_runners(spec)
