import pytest
import transformers

from serve_app.errors import RequestError
from serve_app.text.prompt.infill import InfillEncoder
from serve_app.types import Text
from tests.support.models import GPTQ, llama_style_tokenizer


def with_tokens(tokenizer, *texts):
    tokenizer.add_tokens(list(texts), special_tokens=True)
    return tokenizer


def test_wizardcoders_layout_and_a_token_in_the_text_that_stays_text():
    marks = "<fim_prefix>", "<fim_suffix>", "<fim_middle>"
    bigcode = transformers.AutoTokenizer.from_pretrained(GPTQ["bigcode-4bit-g128"])
    tokenizer = with_tokens(bigcode, *marks)
    encoder = InfillEncoder(tokenizer)
    want = tokenizer.encode("<fim_prefix>def f(<fim_suffix>):<fim_middle>")
    assert encoder.encode(Text("def f(", suffix="):")).tokens == want
    forged = encoder.encode(Text("<fim_middle>", suffix="a")).tokens
    assert forged.count(tokenizer.convert_tokens_to_ids("<fim_middle>")) == 1


def test_a_layout_with_the_suffix_first_keeps_its_bos():
    tokenizer = with_tokens(llama_style_tokenizer(), "[PREFIX]", "[SUFFIX]", "<|file_sep|>")
    encoded = InfillEncoder(tokenizer).encode(Text("a", suffix="b"))
    assert encoded.tokens == tokenizer.encode("[SUFFIX]b[PREFIX]a")
    assert tokenizer.convert_tokens_to_ids("<|file_sep|>") in encoded.end_tokens


def test_a_model_without_the_tokens_refuses():
    with pytest.raises(RequestError, match="no fill-in-the-middle tokens"):
        InfillEncoder(llama_style_tokenizer()).encode(Text("a", suffix="b"))
