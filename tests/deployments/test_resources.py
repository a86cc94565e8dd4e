import math

import pytest
import ray

from serve_app.deployments import ray_internals
from serve_app.deployments.resources import survey_cluster, survey_cores, survey_frontend
from serve_app.errors import SetupError


@pytest.fixture(autouse=True)
def nodes(monkeypatch):
    dead = {"Alive": False, "Resources": {"GPU": 16, "CPU": 64, "tokenray_frontend": 1}}
    resources = [{"GPU": 4}, {"GPU": 1, "CPU": 8}, {"CPU": 2, ray_internals.HEAD_RESOURCE: 1}]
    alive = [{"Alive": True, "Resources": each} for each in resources]
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "nodes", lambda: [dead, *alive])


def test_live_nodes_count_unless_the_cluster_says_what_it_can_get(monkeypatch):
    assert survey_cluster()[:2] == (4, 5)
    monkeypatch.setenv("TOKENRAY_NODE_GPUS", "2")
    assert survey_cluster()[:2] == (2, math.inf)
    monkeypatch.setenv("TOKENRAY_NODE_GPUS", "two")
    with pytest.raises(SetupError, match="must be a whole number"):
        survey_cluster()


@pytest.mark.parametrize(("is_local", "cores"), [(True, 10), (False, math.inf)])
def test_cores_are_limited_only_where_no_node_can_join(monkeypatch, is_local, cores):
    monkeypatch.setattr(ray_internals, "is_local_ray", lambda: is_local)
    assert survey_cores() == cores


def test_a_dead_node_gets_no_frontend():
    assert survey_frontend() == (ray_internals.HEAD_RESOURCE, 2, 1)
