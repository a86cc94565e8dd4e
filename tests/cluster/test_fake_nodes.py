"""The life of a cluster. Its stages share one start, and each goes on from the one before."""

import json
import re
from contextlib import suppress

import psutil
import pytest
import requests

from tests.cluster.fake_cloud import HEAD, fake_cloud
from tests.cluster.service import KEY, Service, eventually
from tests.support.server import ROOT


@pytest.mark.slow
def test_a_cluster_grows_outlives_its_nodes_and_shrinks(faults, tmp_path):
    with fake_cloud(**faults.environment) as cloud:
        service = Service(cloud, faults, tmp_path, "cluster/serve.yaml", max_replicas=2)
        check_that_it_starts_locked_and_without_workers(cloud, service)
        with service.two_streams() as undisturbed:
            check_placement(cloud, service)
        assert undisturbed[0] != undisturbed[1]
        assert answers_through_a_drain(cloud, service) == undisturbed
        assert answers_through_a_lost_node(cloud, service) == undisturbed
        check_metrics(cloud, service)
        assert cloud.workers()
        cloud.set_idle_timeout(minutes=0.01)
        eventually(lambda: not cloud.workers())
        assert service.status()["state"] == "asleep"


def check_that_it_starts_locked_and_without_workers(cloud, service):
    assert service.status()["state"] == "asleep"
    assert not cloud.workers()
    assert requests.get(f"{service.url}/v1/models", timeout=60).status_code == 401
    dashboard = f"http://127.0.0.1:{cloud.dashboard_port}/api/serve/applications/"
    assert requests.get(dashboard, timeout=60).status_code == 401
    assert KEY not in json.dumps(cloud.ask_ray("/api/serve/applications/"))


def check_placement(cloud, service):
    [(node, details)] = cloud.workers().items()
    assert details["resources_total"]["GPU"] == 1
    replicas = service.status()["replicas"]
    assert [(replica["node"], replica["gpu_ids"]) for replica in replicas] == [(node, ["0"])] * 2
    serve = cloud.ask_ray("/api/serve/applications/")
    assert list(serve["proxies"]) == [HEAD]
    for name in "ingress", "tokenizer":
        deployment = serve["applications"]["tokenray"]["deployments"][name]
        assert {replica["node_id"] for replica in deployment["replicas"]} == {HEAD}


def check_metrics(cloud, service):
    page = (ROOT / "docs/monitoring.md").read_text()
    documented = {
        (f"ray_tokenray_{name}{'_bucket' * (kind == 'histogram')}", label)
        for name, kind, labels in re.findall(r"^\| `(\w+)` \| ([a-z]+) \|(.*?)\|", page, re.M)
        for label in ["model", *re.findall(r"\w+", labels)]
    }
    files = "".join(path.read_text() for path in (ROOT / "monitoring").iterdir())
    assert set(re.findall(r"ray_tokenray_\w+", files)) == {name for name, _ in documented}
    missing = {pair for pair in documented if "fast_path" not in pair[0]}  # only a GPU has those

    def all_are_exported():
        for text in cloud.scrape():
            assert KEY not in text
            for name, labels in re.findall(r"^(ray_tokenray_\w+)\{(.*)\}", text, re.M):
                missing.difference_update((name, key) for key in re.findall(r'(\w+)="[^"]', labels))
        return not missing

    with service.two_streams(), suppress(TimeoutError):  # the streams keep the replicas up
        eventually(all_are_exported, 60)
    assert not missing


def answers_through_a_drain(cloud, service):
    with service.two_streams() as answers:
        old = service.status()["replicas"]
        node = old[0]["node"]
        cloud.give_spot_notice(node)
        eventually(lambda: {r["node"] for r in service.status()["replicas"]} - {node})
        # Their successors are up, and they are left to finish: these answers needed no failover.
        assert all(psutil.Process(r["pid"]).status() != psutil.STATUS_ZOMBIE for r in old)
    eventually(lambda: node not in cloud.workers())
    return answers


def answers_through_a_lost_node(cloud, service):
    with service.two_streams() as answers:
        [node] = {replica["node"] for replica in service.status()["replicas"]}
        cloud.pull_the_plug(node)
    assert node not in cloud.workers()
    return answers
