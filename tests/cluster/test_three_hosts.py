"""A head and two workers on a network, where a link breaks. The stages share one start."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.cluster.hosts import can_make_hosts
from tests.cluster.own_machines import WORKERS, own_machines
from tests.cluster.service import Service, eventually

pytestmark = pytest.mark.slow


def test_answers_outlive_a_cut_link_and_the_worker_is_used_again(faults, tmp_path):
    if not can_make_hosts():
        pytest.skip("only root can make network namespaces")
    with own_machines(**faults.environment) as machines:
        replicas = {"min_replicas": 2, "max_replicas": 2}
        service = Service(machines, faults, tmp_path, "cluster/serve_cpu.yaml", **replicas)
        assert service.status()["state"] == "ready"  # since `models-loaded` is running
        eventually(lambda: len(service.status()["replicas"]) == 2)
        with service.two_streams() as undisturbed:
            assert busy_hosts(machines, service) == set(WORKERS)
        assert undisturbed[0] != undisturbed[1]
        assert requests.get("http://127.0.0.1:8265/api/v0/nodes", timeout=60).status_code == 401

        first_ids = set(machines.workers())
        with service.two_streams() as through_the_cut:
            assert busy_hosts(machines, service) == set(WORKERS)
            machines.network.cut("one")
        assert through_the_cut == undisturbed
        with ThreadPoolExecutor() as threads:  # Ray may not know yet that the worker is gone
            assert list(threads.map(service.answer, [0, 1])) == undisturbed
        eventually(lambda: list(machines.workers().values()) == ["two"])

        machines.network.mend("one")
        eventually(lambda: len(service.status()["replicas"]) == 2)
        with service.two_streams() as afterwards:
            assert busy_hosts(machines, service) == set(WORKERS)
        assert afterwards == undisturbed
        assert len(set(machines.workers()) & first_ids) == 1  # the other was never disturbed


def busy_hosts(machines, service):
    hosts = machines.workers()
    return {hosts[r["node"]] for r in service.status()["replicas"] if r["running"]}
