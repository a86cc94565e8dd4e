import json
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
import transformers

from benchmarks import quality
from serve_app.backends.cpu import precompile
from serve_app.errors import SetupError
from serve_app.kernels.cpu.isa import HOST
from serve_app.kernels.cpu.program import run_program
from serve_app.kernels.cpu.team import Team
from tests.support.families import LAYOUTS
from tests.support.models import (
    engine_for,
    finish,
    greedy_reference,
    job,
    logits_in_chunks,
    relative_error,
    tiny_model,
)

TOKENS = np.random.default_rng(0).integers(3, 331, 100).tolist()
SHAPES = {
    "odd sizes": {"hidden_size": 60, "intermediate_size": 77, "head_dim": 20},
    "mistral": {"family": "mistral", "sliding_window": 21},
    "smollm3": {"family": "smollm3", "no_rope_layer_interval": 2},
    **{
        name: {"family": name, **LAYOUTS[name]}
        for name in ("gemma2", "gemma4_text", "gpt_oss", "qwen3_5_moe_text")
    },
}


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
@pytest.mark.parametrize("shape", SHAPES)
def test_logits_do_not_depend_on_chunks_threads_or_leftovers(shape, quantize, tmp_path):
    tiny_model(tmp_path, **SHAPES[shape])
    whole = logits_in_chunks(
        engine_for(tmp_path, quantize=quantize, threads=1).runner, TOKENS, [100]
    )
    runner = engine_for(tmp_path, quantize=quantize, threads=3).runner
    logits_in_chunks(runner, TOKENS[::-1], [100])
    for sizes in ([1] * 100, [7, 33, 2, 58]):
        assert np.array_equal(logits_in_chunks(runner, TOKENS, sizes), whole)


def test_sharded_weights_and_an_older_config(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
    model = tiny_model(tmp_path / "new", rope_parameters=rope)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    config |= {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    [progress] = finish(engine_for(tmp_path), job(TOKENS, max_tokens=10))
    assert progress.tokens == greedy_reference(model, TOKENS, 10)


@pytest.mark.parametrize("runner", ["fused", "fused-gpu"])
def test_a_stored_head_is_used_though_the_config_ties_it(runner, tmp_path):
    model = tiny_model(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    [progress] = finish(engine_for(tmp_path, runner=runner), job(TOKENS, max_tokens=10))
    assert progress.tokens == greedy_reference(model, TOKENS, 10)


def test_the_cache_keeps_to_its_budget(tmp_path):
    tiny_model(tmp_path, head_dim=32)
    block_bytes = 16 * 2 * 2 * 2 * 32 * 4  # positions, layers, KV heads, K and V, head_dim, float32
    assert engine_for(tmp_path, kv_cache_gb=0.01).runner.block_count == 0.01 * 2**30 // block_bytes
    with pytest.raises(SetupError, match="kv_cache_gb must be at least"):
        engine_for(tmp_path, kv_cache_gb=1e-9)


def test_a_second_start_compiles_nothing_and_imports_no_torch(tmp_path):
    tiny_model(tmp_path)
    engine_for(tmp_path, quantize="int4")
    script = f"""
import sys
from numba.core import event
from serve_app.assemble import load_engine
from serve_app.description import describe_model
from serve_app.engine.config import EngineConfig
with event.install_recorder("numba:compile") as compiles:
    load_engine(describe_model(EngineConfig({str(tmp_path)!r}, quantize="int4")))
print(len(compiles.buffer), "torch" in sys.modules, "ray" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0 False False\n"


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_what_is_compiled_ahead_is_what_a_model_needs(quantize, tmp_path, monkeypatch):
    def note_types(team, kernel, *arguments, **options):
        if kernel is run_program:
            signatures.add(tuple(map(numba.typeof, arguments)))
        run(team, kernel, *arguments, **options)

    signatures, run = set(), Team.run
    monkeypatch.setattr(Team, "run", note_types)
    precompile.main(is_quantized=quantize != "none")
    assert len(signatures) == 1
    tiny_model(tmp_path)
    finish(engine_for(tmp_path, quantize=quantize), job([1, 2, 3], max_tokens=3))
    assert len(signatures) == 1


def test_smollm_matches_transformers(smollm):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    [tokens] = quality.passages(smollm, 1)
    engine = engine_for(smollm)
    [progress] = finish(engine, job(tokens, max_tokens=40))
    assert progress.tokens == greedy_reference(model, tokens, 40)
    want = model(torch.tensor([tokens[:100]])).logits[0].detach()
    np.testing.assert_allclose(logits_in_chunks(engine.runner, tokens, [100]), want, atol=1e-3)
    on_torch = engine_for(smollm, runner="fused-gpu", kv_cache_gb=0.01).runner
    np.testing.assert_allclose(logits_in_chunks(on_torch, tokens, [99, 1]), want, atol=1e-3)


@pytest.mark.parametrize("runner", ["fused", "paged"])
def test_bfloat16_products_are_as_near_as_transformers_own_bfloat16(runner, tmp_path):
    model, tokens = tiny_model(tmp_path), list(range(5, 45))
    want = model(torch.tensor([tokens])).logits[0].detach()
    theirs = model.bfloat16()(torch.tensor([tokens])).logits[0].detach().float()
    runner = engine_for(tmp_path, runner=runner, bfloat16_products=True).runner
    error = relative_error(logits_in_chunks(runner, tokens), want)
    assert error < relative_error(theirs, want)
    assert (error > 1e-4) == HOST.has_bfloat16  # elsewhere the setting changes nothing


@pytest.mark.slow
def test_smollm_keeps_its_perplexity_when_quantized(smollm):
    texts = quality.passages(smollm, 12)
    stored, q4_0 = quality.reference_perplexities(smollm, texts)
    assert quality.our_perplexity(smollm, "int8", texts) == pytest.approx(stored, rel=0.01)
    assert quality.our_perplexity(smollm, "int4", texts) < 1.02 * q4_0


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_seeded_answer_is_the_same_in_company_from_the_cache_and_resumed(quantize, smollm):
    settings = {"temperature": 1.0, "top_p": 0.95, "presence_penalty": 0.5, "max_tokens": 20}
    prompt = list(range(1000, 1040))
    seeded = job(prompt, seed=7, **settings)
    [alone] = finish(engine_for(smollm, quantize=quantize, threads=1), seeded)
    engine = engine_for(smollm, quantize=quantize)
    others = [job(list(range(50 * i, 50 * i + 5 + i)), seed=i, **settings) for i in range(15)]
    assert finish(engine, *others[:9], seeded, *others[9:])[9].tokens == alone.tokens
    resumed = job(prompt, alone.tokens[:8], seed=7, **settings)
    again, rest, reseeded = finish(engine, seeded, resumed, job(prompt, seed=8, **settings))
    assert (again.cached_tokens, again.tokens, rest.tokens) == (32, alone.tokens, alone.tokens[8:])
    assert reseeded.tokens != alone.tokens
