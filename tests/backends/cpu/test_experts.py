"""Mixtures of experts: the ways that they are stored, and what must not change their results."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from serve_app.backends.cpu import disk_cache, experts, weights
from serve_app.engine.batch import Batch, Chunk
from serve_app.kernels.cpu.matrix import NumberType
from tests.support.families import LAYOUTS
from tests.support.models import engine_for, job, logits_in_chunks, relative_error, tiny_model

TOKENS = np.random.default_rng(0).integers(3, 331, 60).tolist()
RUNNERS = ["fused", "fused-gpu"]


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    model = tiny_model(folder, "mixtral", **LAYOUTS["mixtral"])
    return folder, model, model(torch.tensor([TOKENS])).logits[0].detach()


@pytest.mark.parametrize("runner", RUNNERS)
def test_experts_saved_as_one_tensor(mixtral, runner, tmp_path):
    _, model, want = mixtral
    model.save_pretrained(tmp_path, save_original_format=False)
    engine = engine_for(tmp_path, runner=runner)
    assert "model.layers.0.mlp.experts.down_proj" in engine.runner.context.checkpoint.tensor_names
    np.testing.assert_allclose(logits_in_chunks(engine.runner, TOKENS), want, atol=1e-4)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_gate_and_an_up_that_cannot_share_a_matrix(mixtral, runner, monkeypatch):
    folder, _, want = mixtral
    monkeypatch.setattr(experts, "stacks", lambda weights: [[weight] for weight in weights])
    runner = engine_for(folder, runner=runner).runner
    layers = runner.backend.weights.experts.values()
    # A GPU holds each of the three parts for all experts together.
    assert {len(layer[0] if runner.name == "fused" else layer) for layer in layers} == {3}
    np.testing.assert_allclose(logits_in_chunks(runner, TOKENS, [59, 1]), want, atol=1e-4)


@pytest.mark.parametrize("runner", RUNNERS)
def test_quantized_experts_stay_near(runner, tmp_path):
    """Every expert is chosen, or rounding would change some token's choice."""
    model = tiny_model(tmp_path, "mixtral", num_local_experts=3, num_experts_per_tok=3)
    got = logits_in_chunks(engine_for(tmp_path, runner=runner, quantize="int8").runner, TOKENS)
    assert 1e-4 < relative_error(got, model(torch.tensor([TOKENS])).logits[0].detach()) < 0.03


def test_experts_are_packed_and_cached_while_routers_keep_their_floats(
    mixtral, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_SMALLEST_BYTES", 0)
    first = engine_for(mixtral[0], quantize="int4").runner
    monkeypatch.setattr(weights, "read_expert_stacks", None)
    second = engine_for(mixtral[0], quantize="int4").runner
    loaded = second.backend.weights
    packed = [m for layer in loaded.experts.values() for expert in layer for m in expert]
    routers = [m for linear, [m] in loaded.linears.items() if linear.name.endswith("gate")]
    assert [m.number_type for m in packed] == [NumberType.INT4] * 2 * 5 * 2
    assert [m.number_type for m in routers] == [NumberType.FLOAT32] * 2
    assert np.array_equal(logits_in_chunks(first, TOKENS), logits_in_chunks(second, TOKENS))


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_expert_that_no_token_chooses_is_not_read(runner, tmp_path):
    model = tiny_model(tmp_path, "gpt_oss", **LAYOUTS["gpt_oss"])
    for layer in model.model.layers:
        layer.mlp.router.bias.data[2] = -100
    want = model(torch.tensor([TOKENS])).logits[0].detach()
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data[2] = torch.nan
    model.save_pretrained(tmp_path)
    got = logits_in_chunks(engine_for(tmp_path, runner=runner).runner, TOKENS)
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_a_neighbour_whose_scores_are_nan_changes_nothing(tmp_path):
    model = tiny_model(tmp_path, "mixtral", **LAYOUTS["mixtral"])
    model.model.embed_tokens.weight.data[2] = torch.nan
    model.save_pretrained(tmp_path)
    runner = engine_for(tmp_path, threads=3).runner
    ours = Chunk(TOKENS, 0, [1, 2, 3, 4], len(TOKENS), job(TOKENS))
    alone = runner.forward(Batch.pack([ours])).copy()
    both = runner.forward(
        Batch.pack([replace(ours, tokens=[2] * 9, blocks=[0], num_logits=1), ours])
    )
    assert np.isnan(both[0]).all()
    assert np.array_equal(both[1:], alone)
