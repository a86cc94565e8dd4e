"""The prompts that come with Tokenray, against those that their models' makers publish."""

import re
from pathlib import Path

import pytest

from serve_app.text import prompt
from serve_app.text.encoder import Encoder
from serve_app.types import Chat
from tests.support.models import llama_style_tokenizer, spec_for, tiny_model

TEMPLATES = Path(prompt.__file__).parent / "templates"
PREAMBLE = (
    "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request.\n\n"
)
ROLES = {"s": "system", "u": "user", "a": "assistant"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untemplated")
    tiny_model(folder, max_position_embeddings=1024)
    tokenizer = llama_style_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


def chat(roles):
    return [{"role": ROLES[role], "content": f"{role}{i}"} for i, role in enumerate(roles)]


def render(name, roles, **tokens):
    tokenizer = llama_style_tokenizer()
    template = (TEMPLATES / f"{name}.jinja").read_text()
    return tokenizer.apply_chat_template(
        chat(roles), chat_template=template, tokenize=False, add_generation_prompt=True, **tokens
    )


def test_alpaca():
    wizard_coder = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
    assert (
        render("alpaca", "u", **wizard_coder) == f"{PREAMBLE}### Instruction:\nu0\n\n### Response:"
    )
    assert render("alpaca", "suau") == (
        "<s>s0\n\n### Instruction:\nu1\n\n### Response:\na2\n\n"
        "### Instruction:\nu3\n\n### Response:"
    )


def test_llama_2():
    assert render("llama-2", "u") == "<s>[INST] u0 [/INST]"
    assert render("llama-2", "suau") == (
        "<s>[INST] <<SYS>>\ns0\n<</SYS>>\n\nu1 [/INST] a2 </s><s>[INST] u3 [/INST]"
    )


@pytest.mark.parametrize("name", ["alpaca", "llama-2"])
def test_any_order_of_messages_keeps_every_text(name, folder, caplog):
    encoder = Encoder(spec_for(folder, chat_template=str(TEMPLATES / f"{name}.jinja")))
    for roles in ("s", "ssuu", "auaau", "suasu"):
        text = llama_style_tokenizer().decode(encoder.encode(Chat(chat(roles))).tokens)
        assert re.findall(r"[sua]\d", text) == [message["content"] for message in chat(roles)]
    assert "no chat template" not in caplog.text


def test_a_model_with_none_says_so(folder, caplog):
    Encoder(spec_for(folder, name="wizard"))
    assert re.search("wizard has no chat template.* alpaca, llama-2", caplog.text)
