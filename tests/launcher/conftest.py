import pytest

from tests.support.models import llama_style_tokenizer, tiny_model


@pytest.fixture
def model(tmp_path):
    tokenizer = llama_style_tokenizer()
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(tmp_path / "my model")
    tiny_model(tmp_path / "my model", vocab_size=len(tokenizer), max_position_embeddings=2**16)
    return {"source": str(tmp_path / "my model")}
