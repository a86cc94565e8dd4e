import pytest

from tests.support.models import llama_style_tokenizer, spec_for, tiny_model


@pytest.fixture(scope="session")
def tiny_spec(tmp_path_factory):
    """A model named m, whose tokenizer loads at once and has a token for each letter."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model(folder, vocab_size=len(llama_style_tokenizer()), max_position_embeddings=4096)
    llama_style_tokenizer().save_pretrained(folder)
    return spec_for(folder, name="m")
