"""Whole engines: their start, and speculation against the same runner without it."""

import json
from dataclasses import replace

import llguidance
import pytest
import transformers

from serve_app.engine.grammar import Grammar
from serve_app.errors import SetupError
from serve_app.runners.native import FusedRunner
from serve_app.text.encoder import Encoder
from serve_app.text.vocabulary import grammar_tokenizer
from tests.support.fake_runner import Knowing
from tests.support.models import (
    adapt,
    engine_for,
    finish,
    greedy_reference,
    job,
    spec_for,
    tiny_model,
)

PROMPT = [7, 8, 9, 10, 11] * 4
TEXT = (
    "The village library opened in 1952 in a room above the bakery. For many years it had only "
    "one shelf, and the books smelled of bread. When the baker retired, the council bought it all."
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    adapt(tiny_model(folder), folder / "lora", target_modules=["v_proj", "up_proj"])
    return folder


@pytest.mark.parametrize("drafter", ["knowing", "model"])
@pytest.mark.parametrize("quantize", ["none", "int4"])
def test_fused_gives_the_very_same_tokens_and_scores(quantize, drafter, folder):
    settings = {"quantize": quantize, "adapters": {"a": str(folder / "lora")}}
    sampled = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 3}
    jobs = [
        job(PROMPT, max_tokens=40, logprobs=3),
        job(PROMPT, [5, 6], max_tokens=40, frequency_penalty=0.5, **sampled),
        job(PROMPT, adapter="a", max_tokens=40, logprobs=0),
    ]
    want = finish(engine_for(folder, speculate=False, **settings), *jobs)
    engine = engine_for(folder, draft=str(folder), **settings)
    engine.speculator.drafter.cost = 0.05  # as if it were smaller
    if drafter == "knowing":
        texts = [[*j.prompt, *j.generated, *w.tokens] for j, w in zip(jobs, want, strict=True)]
        engine.speculator.drafter = Knowing(texts, wrong_at=range(0, 60, 7))
    for _ in ("cold", "from the prefix cache"):
        got = finish(engine, *jobs)
        assert [(g.tokens, g.scores) for g in got] == [(w.tokens, w.scores) for w in want]
    assert engine.num_draft_tokens > engine.num_accepted_tokens > 60


def test_paged_follows_transformers(tmp_path):
    want = greedy_reference(tiny_model(tmp_path, "gpt2"), PROMPT, 30)
    engine = engine_for(tmp_path)
    engine.speculator.drafter = Knowing([PROMPT + want], wrong_at={25, 33})
    assert finish(engine, job(PROMPT, max_tokens=30))[0].tokens == want
    assert (engine.runner.name, engine.num_accepted_tokens > 15) == ("paged", True)


def test_what_cannot_roll_back_does_not_speculate(folder, tmp_path):
    assert engine_for(folder, runner="generic").speculator is None
    assert engine_for(folder, speculate=False, draft=str(folder)).speculator is None
    with pytest.raises(SetupError, match="generic runner cannot use a 'draft'"):
        engine_for(folder, runner="generic", draft=str(folder))
    tiny_model(tmp_path, "bloom")
    with pytest.raises(SetupError, match=r"its draft .* needs the fused or the paged runner"):
        engine_for(folder, draft=str(tmp_path))


def test_a_model_that_fails_on_its_first_token_does_not_start(folder, monkeypatch):
    monkeypatch.setattr(FusedRunner, "forward", lambda *args: 1 / 0)
    with pytest.raises(SetupError, match="fails on its first token: division by zero"):
        engine_for(folder)


def test_smollm_copies_a_text_in_few_steps_also_within_a_grammar(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    chat = [{"role": "user", "content": f"Repeat this text:\n\n{TEXT}"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    spec, engine = spec_for(smollm), engine_for(smollm, quantize="int8")
    pieces = grammar_tokenizer(Encoder(spec).vocabulary_data(), spec.card.vocabulary)
    # It forbids the digits and the full stop that the drafts will have.
    grammar = llguidance.grammar_from("lark", f"start: {json.dumps(TEXT[:26])} /[a-z ]{{30}}/")
    plain = job(prompt, tokenizer.encode(TEXT)[:4], max_tokens=40, stop_token_ids=[2])

    def answer(constrained):
        asked = replace(plain, grammar=grammar) if constrained else plain
        before = engine.num_accepted_tokens
        sequence = engine.add(asked, Grammar(pieces, asked) if constrained else None)
        finish(engine)
        return sequence.progress, engine.num_accepted_tokens - before

    (copied, saved), (bound, saved_in_grammar) = answer(False), answer(True)
    assert saved > len(copied.tokens) / 2
    assert (saved_in_grammar > 0, bound.finish_reason, bound.error) == (True, "stop", None)
    engine.speculator = None
    assert [answer(False)[0].tokens, answer(True)[0].tokens] == [copied.tokens, bound.tokens]
