import io

import pytest
import sentencepiece
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from serve_app.errors import SetupError
from serve_app.text.encoder import Encoder
from serve_app.types import Chat, Text
from serve_app.weights.files import ModelFiles
from tests.support.gguf_files import random_model, tokenizer_keys, write_gguf
from tests.support.models import SMOLLM, spec_for
from tests.support.server import ROOT

TEXTS = [
    "Hello, world! It's 2024; they'LL pay $1234567.89 for HTTPServer/v2.",
    "  two spaces,\ttabs  \n\n\n and\r\nends  ",
    "naïve café 你好，世界 🙂 Привет ١٢٣",
    (ROOT / "serve_app/weights/gguf/blocks.py").read_text(),
]
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}


def described(folder, keys, family="llama"):
    model = random_model(family, **SMALL, vocab_size=len(keys["tokenizer.ggml.tokens"]) + 3)
    return spec_for(write_gguf(folder / "m.gguf", model, keys=keys))


def original(name):
    """As its tokenizer.json has it. AutoTokenizer would not split SmolLM2's digits."""
    return PreTrainedTokenizerFast.from_pretrained(ModelFiles.locate(name).folder())


@pytest.mark.parametrize(
    ("name", "pre", "family"),
    [
        (SMOLLM, "smollm", "llama"),
        ("distilbert/distilgpt2", "gpt-2", "qwen2"),  # transformers has a class of its own for it
        pytest.param("ibm-granite/granite-4.0-350m", "dbrx", "granite", marks=pytest.mark.slow),
    ],
)
def test_a_byte_level_tokenizer_equals_the_original(name, pre, family, tmp_path):
    theirs = original(name)
    spec = described(tmp_path, tokenizer_keys(theirs, pre), family)
    ours = Encoder(spec)
    for text in [*TEXTS, "a<|endoftext|> b"]:
        assert ours.tokenize(Text(text)) == theirs.encode(text)
    assert theirs.eos_token_id is None or theirs.eos_token_id in spec.card.end_tokens
    if theirs.chat_template:
        messages = [{"role": "user", "content": TEXTS[0]}]
        want = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert list(ours.encode(Chat(messages)).tokens) == want


@pytest.mark.parametrize("space_prefix", [True, False])
def test_a_sentencepiece_tokenizer_equals_the_original(space_prefix, tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((ROOT / "docs/architecture.md").read_text().splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=space_prefix,
        num_threads=1,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = list(range(len(theirs)))
    keys = {
        "tokenizer.ggml.tokens": theirs.id_to_piece(ids),
        "tokenizer.ggml.scores": theirs.get_score(ids),
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * (len(ids) - 259),
        "tokenizer.ggml.add_space_prefix": space_prefix,
    }
    ours = AutoTokenizer.from_pretrained(described(tmp_path, keys).files.folder())
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


def with_tokens(*tokens, **more):
    keys = {
        "tokens": ["<unk>", "<s>", "</s>", *(f"w{index}" for index in range(300)), *tokens],
        "token_type": [2, 3, 3] + [1] * 300 + [3] * len(tokens),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | more).items()}


@pytest.mark.parametrize(
    ("keys", "ends"),
    [
        (with_tokens("<|start|>", "<|eot_id|>", "<|eom_id|>"), {2, 304, 305}),
        (with_tokens("<stop>", eot_token_id=303), {2, 303}),
        (with_tokens("<|end|>"), {2, 303}),
        (with_tokens("<|end|>", "<|return|>", "<|call|>"), {2, 304, 305}),
    ],
)
def test_every_end_token_is_found(keys, ends, tmp_path):
    assert described(tmp_path, keys).card.end_tokens == ends


def test_a_token_that_is_listed_twice_shifts_no_id(tmp_path):
    spec = described(tmp_path, with_tokens("<a>", "<a>", "", "<b>", add_bos_token=False))
    assert Encoder(spec).tokenize(Text("<b><a>")) == [306, 303]


def test_further_templates_keep_their_names(tmp_path):
    templates = {
        "tokenizer.chat_template": "{{ 1 }}",
        "tokenizer.chat_template.tool_use": "{{ 2 }}",
    }
    ours = AutoTokenizer.from_pretrained(
        described(tmp_path, with_tokens() | templates).files.folder()
    )
    assert ours.chat_template == {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}


def test_gemma_4_states_its_merges_and_adds_no_space(tmp_path):
    pieces = ["\u2581", "a", "\n", "\u2581a", "\n\n"]
    types = [2, 3, 3] + [1] * 305
    keys = with_tokens(*pieces, model="gemma4", token_type=types, merges=["\u2581 a", "\n \n"])
    assert Encoder(described(tmp_path, keys)).tokenize(Text("a a\n\n")) == [1, 304, 306, 307]


def test_a_merge_of_unknown_tokens_is_refused(tmp_path):
    keys = with_tokens(model="gpt2", pre="qwen2", merges=["no such"])
    with pytest.raises(SetupError, match="its GGUF tokenizer is damaged"):
        described(tmp_path, keys)
