"""examples/retrieval.yaml, on a real Ray."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from serve_app.weights.files import ModelFiles
from tests.support.retrieval import QUERY
from tests.support.server import ROOT, running, wait_for, write_config

pytestmark = pytest.mark.slow

MANY = [f"Note {number} is about {'very ' * (number % 90)}little." for number in range(800)]


@pytest.fixture(scope="module")
def server(faults, tmp_path_factory):
    example = yaml.safe_load((ROOT / "examples/retrieval.yaml").read_text())
    models = example["applications"][0]["args"]["models"]
    for model in models:
        ModelFiles.locate(model["source"]).weights_folder()
        if model["name"] == "minilm":
            model["runner"] = "tests.support.faulty:Braked"
    config = write_config(tmp_path_factory.mktemp("retrieval"), models)
    with running(config, **faults.environment) as server:
        server.wait_until_ready()
        yield server


def embed(server, texts):
    reply = server.client.embeddings.create(model="minilm", input=texts)
    return [item.embedding for item in reply.data], reply.usage.prompt_tokens


def busy_replica(server):
    return wait_for(lambda: [r for r in server.status("minilm")["replicas"] if r["running"]])[0]


def test_the_example(server):
    command = [sys.executable, ROOT / "examples/retrieval_client.py", str(server.port)]
    note, answer = subprocess.check_output(command, text=True).split("\n", 1)
    assert note == "Note: On Saturdays the library closes at four in the afternoon."
    assert "four" in answer or "4" in answer


def test_a_query_overtakes_a_large_request_which_outlives_its_replica(server, faults):
    undisturbed = embed(server, MANY)
    # The ingress tokenizes a text alone, and the tokenizer deployment a long list.
    assert embed(server, MANY[5])[0] == undisturbed[0][5:6]
    with ThreadPoolExecutor(1) as pool:
        with faults.brake("minilm"):
            large = pool.submit(embed, server, MANY)
            victim = busy_replica(server)
            embed(server, QUERY)
            assert not large.done()
            psutil.Process(victim["pid"]).kill()
        assert large.result() == undisturbed
    assert victim["pid"] not in [r["pid"] for r in server.status("minilm")["replicas"]]
