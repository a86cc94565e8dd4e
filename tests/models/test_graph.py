import pytest
import torch
import transformers

from serve_app.engine.cache_spec import NO_WINDOW
from serve_app.models.graph import Graph
from serve_app.models.registry import family_for
from tests.support.models import TINY


@pytest.fixture(scope="module")
def config():
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    return transformers.Qwen3Config(**TINY, **window, head_dim=24)


def test_it_names_every_weight_that_transformers_has(config):
    graph = Graph(family_for(config.to_dict()))
    table = graph.head.embedding.rows, graph.head.embedding.width
    ours = graph.module_shapes | {norm.name: (norm.width,) for norm in graph.norms}
    ours |= {graph.head.name: table, graph.head.embedding.name: table}
    with torch.device("meta"):
        theirs = transformers.Qwen3ForCausalLM(config).named_parameters()
    assert ours == {name.removesuffix(".weight"): weight.shape for name, weight in theirs}


def test_it_gives_the_cache(config):
    groups = Graph(family_for(config.to_dict())).cache_spec.groups
    assert groups == (((1,), (4, 2, 24), 9), ((0,), (4, 2, 24), NO_WINDOW))
