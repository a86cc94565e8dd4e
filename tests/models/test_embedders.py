"""Models that embed or rerank give sentence-transformers' results, on every runner."""

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers
from safetensors.torch import load_file, save_file

from serve_app.assemble import load_engine
from serve_app.weights.files import ModelFiles
from tests.support.models import finish, spec_for
from tests.support.retrieval import (
    CROSS_ENCODER,
    MINILM,
    QUERY,
    TEXTS,
    embedding_job,
    letter_tokenizer,
    tiny_encoder,
    vectors,
)

RUNNERS = ["fused", "fused-gpu", "pooling"]
CLASSIFIER = transformers.AutoModelForSequenceClassification


def ours(folder, texts=TEXTS, query=None, expected_runner=None, **settings):
    spec = spec_for(folder, **settings)
    engine = load_engine(spec)
    assert engine.runner.name == (expected_runner or settings.get("runner", "fused"))
    return vectors(engine, embedding_job(spec, texts, query=query))


def cosines(got, want):
    return (got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)


def their_scores(folder):
    model = st.CrossEncoder(str(folder), activation_fn=torch.nn.Identity())
    return [model.predict((QUERY, text)) for text in TEXTS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runner"),
    [
        (MINILM, "fused"),
        ("intfloat/e5-small-v2", "fused"),
        ("sentence-transformers/all-mpnet-base-v2", "pooling"),
    ],
)
def test_real_embedders(name, runner):
    folder = ModelFiles.locate(name).weights_folder()
    want = st.SentenceTransformer(str(folder)).encode(TEXTS)
    got = ours(name, expected_runner=runner)
    assert cosines(got, want).min() > 0.9999
    np.testing.assert_allclose(got, want, atol=1e-5)
    assert cosines(ours(name, expected_runner=runner, quantize="int8"), want).min() > 0.995


def test_a_real_cross_encoder():
    want = their_scores(ModelFiles.locate(CROSS_ENCODER).weights_folder())
    np.testing.assert_allclose(ours(CROSS_ENCODER, query=QUERY)[:, 0], want, atol=1e-4)
    rounded = ours(CROSS_ENCODER, query=QUERY, quantize="int8")
    assert cosines(rounded.T, np.array([want])) > 0.995


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_vector_is_the_same_to_the_bit_in_any_batch(quantize):
    spec = spec_for(MINILM, quantize=quantize)
    engine = load_engine(spec)
    together = embedding_job(spec, TEXTS * 9)
    backwards = embedding_job(spec, TEXTS[::-1])
    alone = np.concatenate([vectors(engine, embedding_job(spec, [text])) for text in TEXTS])
    first, second = finish(engine, together, backwards)
    np.testing.assert_array_equal(first.vectors, np.tile(alone, (9, 1)))
    np.testing.assert_array_equal(second.vectors, alone[::-1])


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_encoders_embed_and_rank(tmp_path, family, runner):
    settings = {"type_vocab_size": 1} if family == "xlm-roberta" else {}
    tiny_encoder(tmp_path / "embedder", family, transformers.AutoModelForMaskedLM, **settings)
    want = st.SentenceTransformer(str(tmp_path / "embedder")).encode(TEXTS)
    np.testing.assert_allclose(ours(tmp_path / "embedder", runner=runner), want, atol=2e-5)
    tiny_encoder(tmp_path / "ranker", family, CLASSIFIER, num_labels=1, **settings)
    got = ours(tmp_path / "ranker", query=QUERY, runner=runner)[:, 0]
    np.testing.assert_allclose(got, their_scores(tmp_path / "ranker"), atol=2e-5)


@pytest.mark.parametrize("family", ["modernbert", "electra"])
def test_other_encoders_go_through_transformers(tmp_path, family):
    tiny_encoder(tmp_path, family, CLASSIFIER, num_labels=1)
    got = ours(tmp_path, query=QUERY, expected_runner="pooling")[:, 0]
    np.testing.assert_allclose(got, their_scores(tmp_path), atol=2e-5)


def test_an_encoder_of_t5_needs_no_decoder(tmp_path):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    transformers.T5EncoderModel(transformers.T5Config(vocab_size=331, **sizes)).save_pretrained(
        tmp_path
    )
    letter_tokenizer(types=False).save_pretrained(tmp_path)
    theirs = st.SentenceTransformer(str(tmp_path))
    theirs.save(str(tmp_path))
    got = ours(tmp_path, expected_runner="pooling")
    np.testing.assert_allclose(got, theirs.encode(TEXTS), atol=2e-5)


def test_the_first_berts_names_for_norms(tmp_path):
    tiny_encoder(tmp_path)
    want = ours(tmp_path)
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(ours(tmp_path), want)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("mode", ["lasttoken", "weightedmean"])
def test_qwen3_embeddings_layout(tmp_path, runner, mode):
    """Weights with no `model.` and no head, in a config that names a language model."""
    model = tiny_encoder(tmp_path, "qwen3", head_dim=32)
    letter_tokenizer(single="$A </s>", types=False).save_pretrained(tmp_path)
    modules = st.sentence_transformer.modules
    steps = [modules.Transformer(str(tmp_path)), modules.Pooling(64, mode), modules.Normalize()]
    theirs = st.SentenceTransformer(modules=steps)
    theirs.save(str(tmp_path))
    model.config.architectures = ["Qwen3ForCausalLM"]
    model.config.save_pretrained(tmp_path)
    want = [theirs.encode(text) for text in TEXTS]
    assert len(TEXTS[-1]) > 256  # so a native runner takes it in chunks
    np.testing.assert_allclose(ours(tmp_path, runner=runner), want, atol=2e-5)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("tied", [True, False])
def test_qwen3_rerankers_layout(tmp_path, runner, tied):
    """The expected scores are computed as its model card does."""
    folder = tmp_path / "Qwen3-Reranker-tiny"
    causal = transformers.AutoModelForCausalLM
    model = tiny_encoder(folder, "qwen3", causal, head_dim=32, tie_word_embeddings=tied)
    tokenizer = letter_tokenizer()
    want = []
    for text in TEXTS:
        prompt = (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the "
            'Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
            "<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant "
            f"passages that answer the query\n<Query>: {QUERY}\n<Document>: {text}"
            "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        tokens = tokenizer.encode(prompt, add_special_tokens=False, return_tensors="pt")
        with torch.no_grad():
            logits = model(tokens).logits[0, -1, tokenizer.convert_tokens_to_ids(["no", "yes"])]
        want.append(logits.softmax(0)[1])
    got = torch.tensor(ours(folder, query=QUERY, runner=runner)[:, 0]).sigmoid()
    np.testing.assert_allclose(got, want, atol=2e-5)


def test_a_decoder_with_a_head_that_scores(tmp_path):
    tiny_encoder(tmp_path, "llama", CLASSIFIER, num_labels=1)
    got = ours(tmp_path, query=QUERY)[:, 0]
    np.testing.assert_allclose(got, their_scores(tmp_path), atol=2e-5)
