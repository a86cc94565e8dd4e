import copy

import peft
import pytest
import torch
import transformers

from serve_app.engine.core import Engine
from serve_app.engine.speculation import Speculator
from tests.support.drafting import FREE
from tests.support.fake_runner import Knowing
from tests.support.models import PROMPTS, engine_for, finish, job

SIZES = {"vocab_size": 331, "d_model": 32, "d_kv": 12, "d_ff": 48, "num_heads": 3}
LAYERS = {"num_layers": 2, "num_decoder_layers": 3, "decoder_start_token_id": 0}
VARIANTS = {
    "t5": ("t5", {}),
    "flan": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", {}),
}


def tiny_t5(folder, variant):
    torch.manual_seed(0)
    model_type, settings = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **LAYERS, **settings)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    return model


def ask(prompt, generated=(), adapter=None):
    """Sampled, since a random model's likeliest token hardly changes."""
    return job(prompt, generated, adapter, True, max_tokens=24, temperature=2.0, logprobs=0)


def check_scores(model, prompt, answer, generated=()):
    tokens = torch.tensor([[*generated, *answer.tokens]])
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([prompt]), labels=tokens).logits
    want = logits.log_softmax(-1).gather(-1, tokens[..., None]).flatten()[len(generated) :]
    assert len(want) == 24 - len(generated)
    assert [score.logprob for score in answer.scores] == pytest.approx(want.tolist(), abs=2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_batch_a_resumed_answer_and_a_preempted_one_match_transformers(variant, tmp_path):
    model = tiny_t5(tmp_path, variant)
    runner = engine_for(tmp_path).runner
    assert runner.name == "t5"
    runner.max_step_tokens = 20  # so that steps end inside prompts and resumed answers
    for prompt, answer in zip(PROMPTS, finish(Engine(runner, 4), *map(ask, PROMPTS)), strict=True):
        check_scores(model, prompt, answer)
    begun = PROMPTS[0][:19]
    [resumed] = finish(Engine(runner, 4), ask(PROMPTS[1], begun))
    check_scores(model, PROMPTS[1], resumed, begun)
    runner.block_count = 3  # either answer alone fills them
    prompts = [PROMPTS[0][:14], PROMPTS[2][:14]]
    for prompt, answer in zip(prompts, finish(Engine(runner, 4), *map(ask, prompts)), strict=True):
        check_scores(model, prompt, answer)
    assert not runner._texts


def test_answers_share_each_product_whatever_their_adapters(tmp_path):
    model = tiny_t5(tmp_path, "flan")
    config = peft.LoraConfig(target_modules=["q", "k", "v", "wo"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    adapted.save_pretrained(tmp_path / "tuned")
    engine = engine_for(tmp_path, adapters={"tuned": str(tmp_path / "tuned")}, speculate=False)
    rows = []
    engine.runner.model.lm_head.register_forward_hook(lambda _, args, __: rows.append(len(args[0])))
    plain, tuned = finish(engine, ask(PROMPTS[1]), ask(PROMPTS[2], adapter="tuned"))
    check_scores(model, PROMPTS[1], plain)
    check_scores(adapted, PROMPTS[2], tuned)
    assert rows == [2] * 24


def test_drafts_that_are_right_or_wrong_change_no_answer(tmp_path):
    tiny_t5(tmp_path, "flan")
    runner = engine_for(tmp_path).runner
    [want] = finish(Engine(runner, 4), ask(PROMPTS[2]))
    drafter = Knowing([PROMPTS[2] + want.tokens], wrong_at=(37, 42))
    engine = Engine(runner, 4, Speculator(drafter, FREE))
    [got] = finish(engine, ask(PROMPTS[2]))
    assert got.tokens == want.tokens
    assert 0 < engine.num_accepted_tokens < engine.num_draft_tokens
