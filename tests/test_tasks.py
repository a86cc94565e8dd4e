"""A checkpoint's sentence-transformers files, and the config keys that override them."""

import json
import re

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers

from serve_app.assemble import load_engine
from serve_app.errors import SetupError
from tests.support.models import spec_for, tiny_model
from tests.support.retrieval import TEXTS, embedding_job, letter_tokenizer, tiny_encoder, vectors

modules = st.sentence_transformer.modules


def saved(folder, *steps, **settings):
    tiny_encoder(folder)
    model = st.SentenceTransformer(modules=[modules.Transformer(str(folder)), *steps], **settings)
    model.save(str(folder))
    return model


def check(folder, want, **settings):
    spec = spec_for(folder, **settings)
    got = vectors(load_engine(spec), embedding_job(spec, TEXTS))
    np.testing.assert_allclose(got, want, atol=5e-5)
    assert spec.card.dimensions == want.shape[1]


@pytest.mark.parametrize("mode", ["cls", "max", "mean_sqrt_len_tokens", ("cls", "mean")])
def test_pooling_modes(tmp_path, mode):
    check(tmp_path, saved(tmp_path, modules.Pooling(64, mode)).encode(TEXTS))


def test_dense_layers_and_their_overrides(tmp_path):
    plain = modules.Dense(48, 16, bias=False, activation_function=torch.nn.Identity())
    steps = modules.Pooling(64, "mean"), modules.Dense(64, 48), plain, modules.Normalize()
    model = saved(tmp_path, *steps)
    check(tmp_path, model.encode(TEXTS))
    bare = st.SentenceTransformer(modules=[model[0], modules.Pooling(64, "lasttoken")])
    check(tmp_path, bare.encode(TEXTS), pooling="last", dense_layers=False, normalize=False)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_the_default_prompt(tmp_path, include_prompt):
    pooling = modules.Pooling(64, "mean", include_prompt=include_prompt)
    model = saved(tmp_path, pooling, prompts={"query": "Q: "}, default_prompt_name="query")
    check(tmp_path, model.encode(TEXTS))
    own = {"prompts": {"mine": "Mine: "}, "default_prompt": "mine"}
    check(tmp_path, model.encode(TEXTS, prompt="Mine: "), **own)


def test_the_longest_input(tmp_path):
    model = saved(tmp_path, modules.Pooling(64, "mean"))
    whole = model.encode(TEXTS)
    model.max_seq_length = 20
    model.save(str(tmp_path))
    check(tmp_path, model.encode(TEXTS), truncate=True)
    check(tmp_path, whole, max_context=600)


def test_the_task_key_makes_a_chat_model_embed(tmp_path):
    model = tiny_model(tmp_path, max_position_embeddings=512)
    letter_tokenizer().save_pretrained(tmp_path)
    assert spec_for(tmp_path).card.task == "generate"
    ids = [letter_tokenizer().encode(text, return_tensors="pt") for text in TEXTS]
    with torch.no_grad():
        want = torch.stack([model.model(text).last_hidden_state[0, -1] for text in ids])
    check(tmp_path, want.numpy(), task="embed")


@pytest.mark.parametrize(
    ("auto_class", "settings", "message"),
    [
        ("AutoModelForSequenceClassification", {}, "a classifier with 2 labels"),
        ("AutoModelForTokenClassification", {}, "neither generates, embeds nor reranks"),
        ("AutoModel", {"task": "rerank"}, "it has no head that scores"),
        ("AutoModel", {"default_prompt": "x"}, "'x' is not among its 'prompts'"),
        ("AutoModel", {"draft": "a/b"}, "its task is embed, and 'draft' is for generate"),
    ],
)
def test_refusals(tmp_path, auto_class, settings, message):
    tiny_encoder(tmp_path, auto_class=getattr(transformers, auto_class))
    with pytest.raises(SetupError, match=re.escape(message)):
        spec_for(tmp_path, **settings)


def test_a_step_that_would_be_left_out_is_refused(tmp_path):
    saved(tmp_path, modules.Pooling(64, "mean"))
    steps = json.loads((tmp_path / "modules.json").read_text())
    steps.append({"type": "sentence_transformers.models.LayerNorm", "path": "2_LayerNorm"})
    (tmp_path / "modules.json").write_text(json.dumps(steps))
    with pytest.raises(SetupError, match="has Transformer, Pooling, LayerNorm; only"):
        spec_for(tmp_path)
