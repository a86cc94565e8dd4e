"""A real server, through the real SDK, against transformers."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from tests.support.models import greedy_reference, llama_style_tokenizer

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
COUNTING = "1, 2, 3, 4,"


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return transformers.AutoTokenizer.from_pretrained(smollm)


@pytest.fixture(scope="module")
def reference(smollm):
    return transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)


def complete(server, prompt, model="smollm", extra=None, **options):
    """Ask streamed and not, check that both agree, and return (text, finish reason, usage)."""
    options = {"model": model, "prompt": prompt, "temperature": 0, "extra_body": extra} | options
    whole = server.client.completions.create(**options)
    *chunks, last = server.client.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    choice, usage = whole.choices[0], (whole.usage.prompt_tokens, whole.usage.completion_tokens)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [choice.finish_reason]
    assert (last.choices, (last.usage.prompt_tokens, last.usage.completion_tokens)) == ([], usage)
    return choice.text, choice.finish_reason, usage


def test_chat_matches_transformers_and_hides_the_end_token(server, tokenizer, reference):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    *answer, end = greedy_reference(reference, prompt, 100, eos_token_id=2)
    assert tokenizer.decode(end) == "<|im_end|>"
    options = {"model": "smollm", "messages": QUESTION, "temperature": 0}
    with server.client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for reply in (server.client.chat.completions.create(**options), streamed):
        [choice] = reply.choices
        assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
        assert choice.message.content == tokenizer.decode(answer)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            len(prompt),
            len(answer) + 1,
        )


def test_completion_matches_transformers_from_text_and_from_ids(server, tokenizer, reference):
    prompt = tokenizer.encode("The capital of France is")
    want = tokenizer.decode(greedy_reference(reference, prompt, 3))
    assert want.startswith(" Paris")
    for form in ("The capital of France is", prompt, [prompt]):
        assert complete(server, form, max_tokens=3) == (want, "length", (5, 3))


def test_a_sentencepiece_completion_keeps_its_first_space(server):
    space_is = llama_style_tokenizer().convert_tokens_to_ids("▁is")
    text, _, _ = complete(server, "France", "tiny", max_tokens=2, logit_bias={space_is: 100})
    assert text == " is is"


def test_characters_stay_whole(server, tokenizer, reference):
    prompt = "你好，世界。🙂 你好，世界。🙂 你好，"
    want = tokenizer.decode(greedy_reference(reference, tokenizer.encode(prompt), 20))
    assert "世界" in want
    assert complete(server, prompt, max_tokens=20)[0] == want


@pytest.mark.parametrize(
    ("options", "text", "reason", "count"),
    [
        ({"stop": ", 7", "max_tokens": 30}, " 5, 6", "stop", 8),  # spans three tokens
        ({"stop": [", 6x", "7,"], "max_tokens": 30}, " 5, 6, ", "stop", 9),
        ({"stop": ", 6", "max_tokens": 4}, " 5, ", "length", 4),  # held text is released
        ({"stop": ",", "max_tokens": 30, "extra": {"min_tokens": 4}}, " 5, 6", "stop", 6),
        ({"max_tokens": 30, "extra": {"stop_token_ids": [28]}}, " 5", "stop", 3),  # a comma
    ],
)
def test_stops(server, options, text, reason, count):
    assert complete(server, COUNTING, **options) == (text, reason, (11, count))


@pytest.mark.parametrize(
    ("extra", "reason", "count"),
    [({}, "stop", 1), ({"min_tokens": 3}, "stop", 4), ({"ignore_eos": True}, "length", 6)],
)
@pytest.mark.parametrize("end", [2, 290])
def test_every_end_token_stops(server, end, extra, reason, count):
    _, got, usage = complete(server, "a", "tiny", extra, max_tokens=6, logit_bias={end: 100})
    assert (got, usage[1]) == (reason, count)


def test_max_tokens_past_the_context_ends_at_the_context(server):
    _, reason, usage = complete(server, [5] * 10, "tiny", {"ignore_eos": True}, max_tokens=1000000)
    assert (reason, usage) == ("length", (10, 190))


def test_default_lengths(server):
    assert complete(server, "a", "narrow", {"ignore_eos": True})[2][1] == 256
    chat = server.client.chat.completions.create(
        model="tiny", messages=QUESTION, extra_body={"ignore_eos": True}
    )
    assert chat.usage.total_tokens == 200


def opening(stream, length):
    text = ""
    while len(text) < length:
        text += next(stream).choices[0].text
    return text[:length]


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1.0, "seed": 5}])
def test_an_answer_is_the_same_alone_under_load_and_cached(server, sampling):
    def ask(prompt, **options):
        return server.client.completions.create(
            model="smollm", prompt=prompt, max_tokens=16, **options
        )

    prompt = f"{sampling} Once upon a time, in a village by the sea, there lived a fisherman who"
    alone = ask(prompt, **sampling)
    endless = {"max_tokens": 2000, "stream": True, "extra_body": {"ignore_eos": True}}
    with ExitStack() as stack:
        # They take a step whenever it does, so they cannot end before it.
        create = partial(server.client.completions.create, model="smollm", prompt="Tell a story.")
        others = [stack.enter_context(create(temperature=1.0, **endless)) for _ in range(15)]
        again = ask(prompt, **sampling)
        assert server.status("smollm")["replicas"][0]["running"] >= 15
        openings = {opening(stream, 30) for stream in others}
    assert again.choices[0].text == alone.choices[0].text
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (alone, again)]
    assert cached == [0, (alone.usage.prompt_tokens - 1) // 16 * 16]
    assert len(openings) > 5  # unseeded


def test_scoring_a_prompt_that_fills_the_context(server, tiny):
    prompt = np.random.default_rng(0).integers(259, 290, 200).tolist()
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    want = model(torch.tensor([prompt])).logits[0].detach().log_softmax(-1)
    for _ in range(2):  # the second time, the prefix cache must not hide the scores
        reply = server.client.completions.create(
            model="tiny", prompt=prompt, echo=True, logprobs=5, max_tokens=0
        )
        scores = reply.choices[0].logprobs
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        np.testing.assert_allclose(
            scores.token_logprobs[1:], want[range(199), prompt[1:]], atol=1e-4
        )
        best = [sorted(top.values(), reverse=True)[:5] for top in scores.top_logprobs[1:]]
        np.testing.assert_allclose(best, want[:-1].topk(5).values, atol=1e-4)


def test_echo_with_offsets(server):
    [choice] = server.client.completions.create(
        model="smollm",
        prompt="The capital of France is",
        echo=True,
        logprobs=1,
        max_tokens=1,
        temperature=0,
    ).choices
    assert choice.text == "The capital of France is Paris"
    assert choice.logprobs.tokens == ["The", " capital", " of", " France", " is", " Paris"]
    assert choice.logprobs.text_offset == [0, 3, 11, 14, 21, 24]
    assert choice.logprobs.top_logprobs[-1] == {" Paris": choice.logprobs.token_logprobs[-1]}


def test_chat_logprobs(server):
    [choice] = server.client.chat.completions.create(
        model="smollm",
        messages=QUESTION,
        temperature=0,
        max_completion_tokens=4,
        logprobs=True,
        top_logprobs=2,
    ).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert [len(entry.top_logprobs) for entry in entries] == [2] * 4
    assert all(entry.top_logprobs[0].logprob == entry.logprob for entry in entries)


def test_models(server):
    listed = {model.id: model.max_model_len for model in server.client.models.list()}
    long = dict.fromkeys(["narrow", "spare", "pair", "sleepy"], 2**16)
    assert listed == {"smollm": 2048, "tiny": 200} | long
    assert server.client.models.retrieve("tiny").id == "tiny"
