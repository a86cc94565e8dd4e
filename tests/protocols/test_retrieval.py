"""The routes that embed and rerank, with real clients and models, against sentence-transformers."""

import cohere
import numpy as np
import pytest
import sentence_transformers as st
import torch
from langchain_openai import OpenAIEmbeddings

from serve_app.weights.files import ModelFiles
from tests.support.local import Scripted, serving
from tests.support.models import spec_for
from tests.support.retrieval import CROSS_ENCODER, MINILM, QUERY, TEXTS, byte_vocabulary_for_openais

LONG = "word " * 300  # the embedder takes 256 tokens
EMBED = "/v1/embeddings"
RERANK = "/v1/rerank"


@pytest.fixture(scope="module")
def server(tiny_spec):
    embedder = spec_for(MINILM, name="minilm", prompts={"query": "Find: ", "passage": "Text: "})
    ranker = spec_for(CROSS_ENCODER, name="ranker")
    with (
        byte_vocabulary_for_openais(),
        serving(tiny_spec, Scripted(tiny_spec), embedder, ranker, limits={"inputs": 900}) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def theirs():
    return st.SentenceTransformer(str(ModelFiles.locate(MINILM).weights_folder()))


@pytest.fixture(scope="module")
def their_ranker():
    folder = ModelFiles.locate(CROSS_ENCODER).weights_folder()
    return st.CrossEncoder(str(folder), activation_fn=torch.nn.Identity())


@pytest.fixture(scope="module")
def logits(their_ranker):
    return their_ranker.predict([(QUERY, text) for text in TEXTS])


def embed(server, texts, **options):
    reply = server.post(EMBED, {"input": texts, **options})
    assert reply.ok, reply.text
    return [item["embedding"] for item in reply.json()["data"]]


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_openais_sdk(server, theirs):
    reply = server.client.embeddings.create(model="minilm", input=TEXTS)  # it asks for base64
    assert [item.index for item in reply.data] == [0, 1, 2, 3]
    assert_close([item.embedding for item in reply.data], theirs.encode(TEXTS))
    tokens = sum(map(len, theirs.tokenizer(TEXTS)["input_ids"]))
    assert (reply.model, reply.usage.prompt_tokens) == ("minilm", tokens)
    assert server.take_finished()[-1][0].prompt_tokens == tokens


def test_every_form_of_input(server, theirs):
    ids = theirs.tokenizer(TEXTS)["input_ids"]
    want = theirs.encode(TEXTS)
    assert_close(embed(server, TEXTS[0]), want[:1])
    assert_close(embed(server, ids[0]), want[:1])
    assert_close(embed(server, ids), want)


def test_fewer_dimensions_are_normalized_again(server, theirs):
    want = theirs.encode(TEXTS, truncate_dim=100, normalize_embeddings=True)
    assert_close(embed(server, TEXTS, dimensions=100), want)


def test_langchain_sends_openais_token_ids(server, theirs):
    client = OpenAIEmbeddings(model="minilm", base_url=f"{server.url}/v1", api_key="none")
    assert_close(client.embed_documents(TEXTS), theirs.encode(TEXTS))
    assert_close(client.embed_query(QUERY), theirs.encode(QUERY))


def test_coheres_sdk(server, theirs, logits):
    client = cohere.ClientV2("none", base_url=server.url)
    reply = client.embed(model="minilm", texts=TEXTS, input_type="search_document")
    assert_close(reply.embeddings.float_, theirs.encode(TEXTS, prompt="Text: "))
    for ranking in (client, cohere.Client("none", base_url=server.url)):
        results = ranking.rerank(model="ranker", query=QUERY, documents=TEXTS, top_n=2).results
        best = np.argsort(-logits)[:2]
        assert [result.index for result in results] == best.tolist()
        assert_close([r.relevance_score for r in results], torch.tensor(logits[best]).sigmoid())


@pytest.mark.parametrize("choice", [{"prompt_name": "query"}, {"input_type": "search_query"}])
def test_a_named_prompt(server, theirs, choice):
    assert_close(embed(server, TEXTS, **choice), theirs.encode(TEXTS, prompt="Find: "))


@pytest.mark.parametrize("path", ["/rerank", RERANK])
def test_jinas_and_vllms_shape(server, logits, path):
    documents = [TEXTS[0], *({"text": text} for text in TEXTS[1:])]
    reply = server.post(path, {"query": QUERY, "documents": documents}).json()
    ranked = [TEXTS[index] for index in np.argsort(-logits)]
    assert [result["document"]["text"] for result in reply["results"]] == ranked
    assert reply["model"] == "ranker"


def test_teis_shape(server, logits):
    body = {"query": QUERY, "texts": TEXTS, "raw_scores": True, "return_text": True}
    results = server.post("/rerank", body).json()
    assert [result["text"] for result in results] == [TEXTS[i] for i in np.argsort(-logits)]
    assert_close([result["score"] for result in results], sorted(logits, reverse=True))


def test_long_texts_are_cut_on_request(server, theirs, their_ranker):
    assert_close(embed(server, LONG, truncate=True), theirs.encode([LONG]))
    assert_close(embed(server, LONG, truncate_prompt_tokens=5), theirs.encode(["word " * 3]))
    for query, text in [(QUERY, LONG * 2), (LONG, "other " * 280), ("other " * 280, LONG)]:
        body = {"query": query, "texts": [text], "raw_scores": True, "truncate": True}
        [result] = server.post("/rerank", body).json()
        assert_close(result["score"], their_ranker.predict((query, text)))


def test_many_short_texts_are_few_jobs(server):
    jobs = server.others["minilm"].jobs
    before = len(jobs)
    vectors = embed(server, ["cats", "dogs"] * 450)
    assert len(jobs) == before + 1
    assert vectors == embed(server, ["cats", "dogs"]) * 450


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (EMBED, {"input": ["a", LONG]}, "is 256 tokens, but 'input[1]' has 302 tokens"),
        (EMBED, {"input": "a " * 500_000}, "'input' has 1000000 characters"),
        (EMBED, {"input": []}, "input"),
        (EMBED, {"input": ""}, "'input' is empty"),
        (EMBED, {"input": ["a", ""]}, "'input[1]' is empty"),
        (EMBED, {"input": ["a"] * 901}, "900"),
        (EMBED, {"input": [101, 40_000, 102]}, "ids run from 0 to 30521"),
        (EMBED, {"input": [97, 116]}, "which are not OpenAI's either"),  # "at" is one token
        (EMBED, {"input": "a", "dimensions": 385}, "'minilm' has only 384"),
        (EMBED, {"input": "a", "prompt_name": "x"}, "its prompts are query, passage"),
        (EMBED, {"input": "a", "model": "m"}, "can only generate. These can embed: minilm."),
        (RERANK, {"query": "a", "documents": [LONG * 2]}, "512 tokens, but 'documents[0]' has 604"),
        (RERANK, {"query": "a", "documents": []}, "documents"),
        (RERANK, {"query": "", "documents": ["a"]}, "query"),
        (RERANK, {"query": "a"}, "either 'documents' or 'texts'"),
        (RERANK, {"query": "a", "texts": ["a"], "model": "minilm"}, "These can rerank: ranker."),
        (
            "/v1/chat/completions",
            {"model": "minilm", "messages": [{"role": "user", "content": "a"}]},
            "'minilm' can only embed. These can generate: m.",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_before_any_is_computed(server, path, body, message):
    before = [len(model.jobs) for model in server.others.values()]
    reply = server.post(path, body)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]
    assert [len(model.jobs) for model in server.others.values()] == before
