"""LongRoPE, under which every key of a sequence changes once that outgrows its short context."""

import json

import pytest
import torch

from tests.support.families import long_rope
from tests.support.models import PROMPTS, engine_for, finish, job, tiny_model

SHORT_CONTEXT = 40


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    return folder, tiny_model(folder, "phi3", **long_rope(SHORT_CONTEXT))


def reference(model, prompt, count):
    """With no cache, so that each token comes from a whole pass at its own length."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("runner", ["fused", "fused-gpu"])
def test_short_and_long_sequences_share_a_batch_but_no_prefix(phi, runner):
    folder, model = phi
    engine = engine_for(folder, runner=runner)
    short, long = PROMPTS[0][:33], PROMPTS[0][:70]
    finish(engine, job(short, max_tokens=1))
    answers = finish(engine, job(long, max_tokens=16), job(short, max_tokens=16))
    assert [answer.tokens for answer in answers] == [reference(model, p, 16) for p in (long, short)]
    assert [answer.cached_tokens for answer in answers] == [0, 32]


def test_an_answer_resumed_on_either_side_of_the_switch_is_the_same(phi):
    folder, model = phi
    prompt = PROMPTS[2]
    want = reference(model, prompt, 16)
    jobs = [job(prompt, want[:done], max_tokens=16) for done in (6, 7, 8)]
    answers = finish(engine_for(folder), *jobs)
    assert [answer.tokens for answer in answers] == [want[6:], want[7:], want[8:]]


def test_drafts_stop_at_the_switch(phi):
    folder, model = phi
    engine = engine_for(folder, draft=str(folder))
    engine.speculator.drafter.cost = 0.01
    for length in (30, 31, 32):
        prompt = PROMPTS[2][:length]
        [answer] = finish(engine, job(prompt, max_tokens=24))
        assert answer.tokens == reference(model, prompt, 24)
    assert engine.num_accepted_tokens == engine.num_draft_tokens > 20


def test_microsofts_config_which_names_its_own_code_and_older_keys(phi, tmp_path):
    _, model = phi
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config["rope_scaling"] = {"type": "su"} | {k: v for k, v in rope.items() if type(v) is list}
    config["auto_map"] = {"AutoModelForCausalLM": "microsoft/Phi-3--modeling_phi3.Phi3ForCausalLM"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine = engine_for(tmp_path)
    [answer] = finish(engine, job(PROMPTS[2], max_tokens=12))
    assert (engine.runner.name, answer.tokens) == ("fused", reference(model, PROMPTS[2], 12))
