"""Which GPUs each model asks Ray for, and which its replicas get."""

import dataclasses
import math
import re

import pytest
import ray

from benchmarks.random_models import Settings
from serve_app.config import ModelConfig, parse_config
from serve_app.deployments.gpus import Cluster, assign_gpus, survey_cluster
from serve_app.errors import SetupError
from tests.support.models import llama_style_tokenizer, tiny_model
from tests.support.server import running, wait_for, write_config

CPU, MAC = (0, "cpu"), (0, "mps")


def assigned(models, cluster):
    config = parse_config({"models": [{"source": f"m{i}"} | m for i, m in enumerate(models)]})
    return [(m.gpu_share, m.compute_device) for m in assign_gpus(config.models, cluster)]


@pytest.mark.parametrize(
    ("models", "cluster", "want"),
    [
        ([{}, {}], Cluster(0, 0), [CPU, CPU]),
        ([{}, {"gpu": 0}, {"device": "cpu"}], Cluster(0, 0, is_mac=True), [MAC, CPU, CPU]),
        ([{}, {}], Cluster(1, math.inf), [(1, "cuda")] * 2),
        ([{}, {}, {}], Cluster(1, 1), [(0.33, "cuda")] * 3),
        ([{"autoscaling": {"min_replicas": 4}}], Cluster(2, 2), [(0.5, "cuda")]),
        ([{"gpu": 2, "gpu_split": [17.6, 18.9]}, {}], Cluster(2, 2), [(2, "cuda"), CPU]),
        ([{"gpu": 0.5, "device": "cpu"}, {}], Cluster(2, 2), [(0.5, "cpu"), (1, "cuda")]),
    ],
)
def test_auto_leaves_nothing_pending(models, cluster, want):
    assert assigned(models, cluster) == want


@pytest.mark.parametrize(
    ("model", "cluster", "message"),
    [
        ({"device": "cuda"}, Cluster(0, 0), "'m0': it asks for 'gpu: 1', but no node has more"),
        ({"gpu": 4}, Cluster(2, math.inf), "no node has more than 2 GPUs"),
        ({"gpu": 0.25, "autoscaling": {"min_replicas": 5}}, Cluster(1, 1), "need 1.25 GPUs"),
        ({"gpu_split": [1, 2, 3]}, Cluster(4, 4), "gpu_split has 3 budgets, so it needs 'gpu: 3'"),
        ({"gpu": 1, "device": "mps"}, Cluster(1, 1), "leave 'gpu' out"),
    ],
)
def test_what_cannot_be_had_is_refused(model, cluster, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        assigned([model], cluster)


def test_live_nodes_count_unless_the_cluster_says_what_it_can_get(monkeypatch):
    nodes = [(False, {"GPU": 16}), (True, {"GPU": 4}), (True, {"GPU": 1}), (True, {"CPU": 2})]
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": a, "Resources": r} for a, r in nodes])
    assert survey_cluster()[:2] == (4, 5)
    monkeypatch.setenv("TOKENRAY_NODE_GPUS", "2")
    assert survey_cluster()[:2] == (2, math.inf)
    monkeypatch.setenv("TOKENRAY_NODE_GPUS", "two")
    with pytest.raises(SetupError, match="must be a whole number"):
        survey_cluster()


def test_the_benchmarks_settings_are_the_configs_defaults():
    config, settings = ModelConfig(source="a", name="random", gpu=1), Settings("a")
    assert dataclasses.asdict(settings) == {name: getattr(config, name) for name in vars(settings)}


def test_four_quarters_land_on_one_of_two_logical_gpus(tmp_path):
    tiny_model(tmp_path)
    llama_style_tokenizer().save_pretrained(tmp_path)
    model = {"source": str(tmp_path), "name": "m", "gpu": 0.25, "device": "cpu", "threads": 1}
    config = write_config(tmp_path, [model | {"autoscaling": {"min_replicas": 4}}])
    with running(config, RAY_OVERRIDE_RESOURCES='{"GPU": 2}', CUDA_VISIBLE_DEVICES="5,7") as server:
        server.wait_until_ready()
        wait_for(lambda: len(server.status("m")["replicas"]) == 4, 120)
        seen = [
            (replica["device"], replica["gpu_ids"]) for replica in server.status("m")["replicas"]
        ]
    assert seen in ([("cpu", ["5"])] * 4, [("cpu", ["7"])] * 4)
