from contextlib import contextmanager

import ollama
import pytest

from tests.support.local import Scripted, serving
from tests.support.retrieval import tiny_embedder_and_ranker
from tests.support.templates import tool_model

_THINKS = "{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.fixture(scope="session")
def serve_ollama():
    """As `serving`, with Ollama's own client as `ollama`."""

    @contextmanager
    def serve(spec, model=None, others=(), **settings):
        with serving(spec, model or Scripted(spec), *others, **settings) as server:
            server.ollama = ollama.Client(server.url)
            yield server

    return serve


@pytest.fixture(scope="session")
def _server(serve_ollama, smollm, tmp_path_factory):
    spec = tool_model(tmp_path_factory.mktemp("m"), smollm, "hermes", _THINKS)
    others = tiny_embedder_and_ranker(tmp_path_factory.mktemp("retrieval"))
    with serve_ollama(spec, others=others) as server:
        yield server


@pytest.fixture
def server(_server):
    """A scripted model named m, that calls tools and thinks; an embedder; and a ranker."""
    _server.model.script.clear()
    return _server
