"""Other kinds of model, through the real routes, tokenizer and engine. None needs Ray."""

import re
from pydoc_data.topics import topics

import numpy as np
import openai
import pytest
import sentencepiece
import torch
import transformers
import yaml

from serve_app.app import describe_all
from tests.support.local import LocalEngine, serving
from tests.support.models import (
    GPTQ,
    SMOLLM,
    adapt,
    gptq_expected,
    greedy_reference,
    relative_error,
    spec_for,
    tiny_model,
)
from tests.support.server import ROOT
from tests.support.spelling import token_bytes
from tests.support.vision import data_url, encoded, picture, tiny_vision_model, vision_reference

FLAN, GPT2 = "google/flan-t5-small", "distilbert/distilgpt2"
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def llava(folder):
    return tiny_vision_model(folder / "llava", "llava")


@pytest.fixture(scope="module")
def pieces(folder):
    """A Llama whose only tokenizer file is a SentencePiece model, and an adapter for it."""
    model = tiny_model(folder / "pieces", vocab_size=400)
    with (folder / "pieces/tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(topics["objects"].splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
        )
    processor = sentencepiece.SentencePieceProcessor(str(folder / "pieces/tokenizer.model"))
    return model, adapt(model, folder / "adapter", target_modules="all-linear"), processor


def served(source, **settings):
    spec = spec_for(source, **settings)
    return serving(spec, LocalEngine(spec))


@pytest.fixture(scope="module")
def flan_server():
    with served(FLAN) as server:
        yield server


@pytest.fixture(scope="module")
def gpt2_server():
    with served(GPT2) as server:
        yield server


@pytest.fixture(scope="module")
def llava_server(folder, llava):
    with served(folder / "llava", name="llava") as server:
        yield server


@pytest.fixture(scope="module")
def pieces_server(folder, pieces):
    adapters = {"tuned": str(folder / "adapter")}
    with served(folder / "pieces", name="pieces", adapters=adapters) as server:
        yield server


@pytest.fixture
def server(request):
    """The server of the model that the test's parameter `model` names."""
    servers = {FLAN: "flan_server", GPT2: "gpt2_server", "llava": "llava_server"}
    return request.getfixturevalue(servers[request.getfixturevalue("model")])


def streamed(chunks):
    return "".join(chunk.choices[0].text for chunk in chunks)


@pytest.mark.parametrize("name", GPTQ)
def test_gptq_scores_match_the_tools_own(name):
    tokens, logits = gptq_expected(GPTQ[name])
    want = torch.tensor(logits[:-1]).log_softmax(-1)
    with served(GPTQ[name], name=name) as server:
        reply = server.client.completions.create(
            model=name, prompt=tokens, echo=True, logprobs=0, max_tokens=0
        )
    got = np.array(reply.choices[0].logprobs.token_logprobs[1:])
    error = got - want[range(len(want)), tokens[1:]].numpy()
    assert np.sqrt(np.mean(error**2) / np.mean(logits**2)) < 0.04  # of 23 numbers, so a wider bound


def test_flan_t5_matches_transformers(flan_server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(FLAN)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(FLAN)
    prompt = "Translate to German: The house is wonderful."
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12)[0]
    want = tokenizer.decode(tokens, skip_special_tokens=True)
    assert "Haus" in want
    assert (
        streamed(
            flan_server.client.completions.create(model=FLAN, prompt=prompt, stream=True, **GREEDY)
        )
        == want
    )
    chat = flan_server.client.chat.completions.create(
        model=FLAN, messages=[{"role": "user", "content": prompt}], **GREEDY
    )
    assert (chat.choices[0].message.content, chat.usage.completion_tokens) == (
        want,
        len(tokens) - 1,
    )


def test_an_encoders_full_prompt_leaves_room_for_the_answer(flan_server):
    reply = flan_server.client.completions.create(
        model=FLAN,
        prompt=[100] * 512,
        max_tokens=3,
        echo=True,
        logprobs=1,
        extra_body={"ignore_eos": True},
    )
    scored = [logprob is not None for logprob in reply.choices[0].logprobs.token_logprobs]
    assert scored == [False] * 512 + [True] * 3


def test_a_model_with_no_template_gets_the_plain_one(gpt2_server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    prompt = tokenizer.encode("System: Be brief.\n\nUser: Hello\n\nAssistant:")
    want = tokenizer.decode(greedy_reference(model, prompt, 12))
    assert want.startswith("\nUser:")  # so the turn ends at once
    reply = gpt2_server.client.chat.completions.create(model=GPT2, messages=messages, **GREEDY)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == ("", len(prompt))
    assert reply.choices[0].finish_reason == "stop"


def test_sentencepiece_and_an_adapter(pieces_server, pieces):
    base, adapted, processor = pieces
    prompt, ignoring = "The object is 你好", {"ignore_eos": True}
    # Whole words only: tokenizers differ in how they show bytes that form no character.
    words = [i for i in range(259, 400) if processor.id_to_piece(i).isprintable()]
    bias = dict.fromkeys(words, 100)
    tokens = processor.encode(prompt, add_bos=True)
    for name, model in (("pieces", base), ("tuned", adapted)):
        answer = greedy_reference(
            model, tokens, 12, suppress_tokens=sorted({*range(400)} - {*words})
        )
        chunks = list(
            pieces_server.client.completions.create(
                model=name,
                prompt=prompt,
                stream=True,
                logit_bias=bias,
                extra_body=ignoring,
                **GREEDY,
            )
        )
        assert chunks[-1].usage.prompt_tokens == len(tokens)
        assert prompt + streamed(chunks) == processor.decode(tokens + answer)
    assert pieces_server.client.models.retrieve("tuned").parent == "pieces"


def ask_about(server, url, model="llava"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "is"}]
    messages = [{"role": "user", "content": parts}]
    return server.client.chat.completions.create(
        model=model, messages=messages, logprobs=True, extra_body={"ignore_eos": True}, **GREEDY
    )


def test_a_vision_chat(llava_server, llava):
    length, tokens = vision_reference(*llava, [picture(0)], 12)
    reply = ask_about(llava_server, data_url(encoded(picture(0))))
    want = token_bytes(llava[1].tokenizer, tokens)
    assert [entry.bytes for entry in reply.choices[0].logprobs.content] == want
    assert reply.usage.prompt_tokens == length


@pytest.mark.parametrize(
    ("model", "url", "message"),
    [
        ("llava", data_url(b"no image"), "is damaged"),
        ("llava", "http://127.0.0.1:1/a.png", "image_hosts"),
        (GPT2, data_url(encoded(picture(0))), "takes no images"),
    ],
    ids=["damaged", "remote", "blind"],
)
def test_a_bad_image_is_a_400(server, model, url, message):
    with pytest.raises(openai.BadRequestError, match=message):
        ask_about(server, url, model)


@pytest.mark.slow
def test_the_example_runner(smollm):
    example = yaml.safe_load((ROOT / "examples/custom_runner.yaml").read_text())
    _, [spec] = describe_all(example["applications"][0]["args"])
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    del model.model.layers[-2]
    want = (
        model(torch.tensor([[504, 3575, 282]]), use_cache=False).logits[0].detach().log_softmax(-1)
    )
    with serving(spec, LocalEngine(spec)) as server:
        reply = server.client.completions.create(
            model="smollm2-shallow", prompt=[504, 3575, 282], echo=True, logprobs=0, max_tokens=0
        )
    got = np.array(reply.choices[0].logprobs.token_logprobs[1:])
    assert relative_error(got, want[[0, 1], [3575, 282]]) < 1e-4


@pytest.mark.parametrize("model", [GPT2, FLAN, "llava"])
def test_constraints_on_the_paged_and_generic_runners(server, model):
    body = {"model": model, "prompt": "Is it?", "guided_regex": "(yes|no)[0-9]", "n": 3}
    for choice in server.post("/v1/completions", body).json()["choices"]:
        assert re.fullmatch("(yes|no)[0-9]", choice["text"])


def test_images_on_the_other_apis(llava_server):
    url = data_url(encoded(picture(0)))
    want, options = (
        ask_about(llava_server, url),
        {"model": "llava", "extra_body": {"temperature": 0}},
    )
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "is"}]
    response = llava_server.client.responses.create(
        input=[{"role": "user", "content": parts}], max_output_tokens=12, **options
    )
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": "is"}]
    message = llava_server.anthropic.messages.create(
        messages=[{"role": "user", "content": parts}], max_tokens=12, **options
    )
    assert response.output_text == message.content[0].text == want.choices[0].message.content
    assert response.usage.input_tokens == want.usage.prompt_tokens
