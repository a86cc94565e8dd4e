import numpy as np
import ollama
import pytest
import torch
import transformers


def mean_pooled(server, text):
    folder = server.others["embedder"].spec.files.folder()
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[0]
    return states.mean(0).numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


def test_vectors_have_a_length_of_one_except_on_the_older_route(server):
    cats, dog = mean_pooled(server, "cats"), mean_pooled(server, "dog")
    reply = server.ollama.embed("embedder:latest", ["cats", "dog"])
    np.testing.assert_allclose(reply.embeddings, [unit(cats), unit(dog)], atol=1e-4)
    assert reply.prompt_eval_count == 6 + 5
    cut = server.ollama.embed("embedder", "cats", dimensions=8)
    np.testing.assert_allclose(cut.embeddings, [unit(cats[:8])], atol=1e-4)
    older = server.ollama.embeddings("embedder", "cats")
    np.testing.assert_allclose(older.embedding, cats, atol=1e-4)


def test_a_long_text_is_cut_unless_the_client_says_no(server):
    assert server.ollama.embed("embedder", "a" * 900).prompt_eval_count == 700
    with pytest.raises(ollama.ResponseError, match="maximum context length is 700"):
        server.ollama.embed("embedder", "a" * 900, truncate=False)


def test_no_text_gives_no_vector(server):
    assert server.ollama.embed("embedder").embeddings == []
    assert server.ollama.embeddings("embedder").embedding == []
