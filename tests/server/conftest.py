import json

import pytest

from tests.support.models import SMOLLM, llama_style_tokenizer, tiny_model
from tests.support.server import running, write_config


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a tiny Llama, whose second end token is 290."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model(folder, vocab_size=len(llama_style_tokenizer()), max_position_embeddings=2**16)
    llama_style_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 290]}))
    return folder


@pytest.fixture(scope="package")
def server(smollm, tiny, faults, tmp_path_factory):
    def faulty(runner):
        return {"source": str(tiny), "threads": 1, "runner": f"tests.support.faulty:{runner}"}

    models = [
        {"source": SMOLLM, "name": "smollm", "max_context": 2048},
        {"source": str(tiny), "name": "tiny", "max_context": 200},
        faulty("Braked") | {"name": "narrow", "max_batch": 1, "max_queue": 1},
        faulty("HangsOnce") | {"name": "spare"},
        faulty("LosesItsDevice") | {"name": "pair", "autoscaling": {"min_replicas": 2}},
        {"source": str(tiny), "name": "sleepy", "autoscaling": {"min_replicas": 0}},
    ]
    limits = {"stall_s": 5, "step_s": 5, "slow_reader_s": 2}
    config = write_config(tmp_path_factory.mktemp("server"), models, grpc=True, limits=limits)
    with running(config, **faults.environment) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture
def braked(faults):
    """The model `narrow` crawls, so that none of its answers ends before the test ends it."""
    with faults.brake("narrow"):
        yield
