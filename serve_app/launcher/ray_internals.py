"""What the launcher uses that Ray does not make public. Check each when Ray's version moves."""

import signal
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from subprocess import list2cmdline
from types import SimpleNamespace
from typing import Any, Literal

import ray
from cachetools import TTLCache, cached
from ray.serve.context import _get_global_client

from serve_app.deployments.ray_internals import NAMESPACE

_raylet: Any = ray._raylet  # its stubs leave most of it out

WORKER_SCRIPT = str(Path(ray.__file__).with_name("_private") / "workers/default_worker.py")
# What every worker, or one that all others wait for, imports beyond `ray.serve`.
WORKER_MODULES = [
    "ray._private.workers.default_worker",
    "ray.serve._private.controller",
    "ray.serve._private.proxy",
    "ray.serve._private.replica",
]
Agent = Literal["dashboard_agent", "runtime_env_agent"]  # the first exports Ray's metrics
_AGENT_PORTS = {
    "dashboard_agent": [
        _raylet.METRICS_AGENT_PORT_NAME,
        _raylet.METRICS_EXPORT_PORT_NAME,
        _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    ],
    "runtime_env_agent": [_raylet.RUNTIME_ENV_AGENT_PORT_NAME],
}
_SURVEY_S = 10  # no node joins or leaves the launcher's Ray


def start_small_ray(worker_script: str, stand_ins: Mapping[Agent, list[str]]) -> None:
    """`ray.init` with no autoscaler, dashboard or log monitor, and other commands for some agents.

    Even when switched off, the dashboard starts, and asks the cloud metadata addresses where it is.
    """
    from unittest.mock import patch

    from ray._private import node, services

    start_process = services.start_ray_process

    def start_with_stand_ins(command: list[str], *args: Any, **options: Any) -> Any:
        flags = [f"--{name}_command={list2cmdline(words)}" for name, words in stand_ins.items()]
        return start_process(command + flags, *args, **options)  # a flag's last value counts

    class SmallNode(node.Node):
        def __init__(self, ray_params: Any, **options: Any) -> None:
            ray_params.update(no_monitor=True, include_log_monitor=False, worker_path=worker_script)
            super().__init__(ray_params, **options)

        def start_api_server(self, **_: Any) -> None:
            pass

        def start_raylet(self, *args: Any, **options: Any) -> None:
            for agent in stand_ins:
                for port in _AGENT_PORTS[agent]:  # or the raylet would wait for the agent's choice
                    _raylet.persist_port(self._session_dir, self._node_id, port, -1)
            with patch.object(services, "start_ray_process", start_with_stand_ins):
                super().start_raylet(*args, **options)

    with patch.object(node, "Node", SmallNode):
        ray.init(address="local", namespace=NAMESPACE, include_dashboard=False)


def drop_metrics() -> None:
    """With no agent to collect them, recording Ray's metrics would only cost each request time."""
    from ray.util.metrics import Metric

    metric_class: Any = Metric
    metric_class._record = lambda *args, **options: None


def survey_nodes_seldom() -> None:
    """Serve's controller asks Ray about the nodes in each round, which is most of its idle time."""
    from ray.serve._private.cluster_node_info_cache import ClusterNodeInfoCache

    cache_class: Any = ClusterNodeInfoCache
    cache_class.update = cached(TTLCache(1, _SURVEY_S))(cache_class.update)


def log_forwarder() -> Callable[[], None]:
    """One round of Ray's log monitor, which has this process print its workers' new lines."""
    from ray._private.log_monitor import LogMonitor, is_proc_alive

    node: Any = ray._private.worker._global_node
    logs = node.get_logs_dir_path()
    monitor: Any = LogMonitor(node.node_ip_address, logs, node.get_gcs_client(), is_proc_alive)

    def forward() -> None:
        monitor.update_log_filenames()
        monitor.open_closed_files()
        while monitor.check_log_files_and_publish_updates():
            pass

    return forward


def started_processes() -> list[subprocess.Popen[bytes]]:
    """Those that `ray.init` started."""
    node: Any = ray._private.worker._global_node
    return [info.process for infos in node.all_processes.values() for info in infos]


def lost_process() -> str | None:
    """Which of the processes that `ray.init` started has ended, and how."""
    node: Any = ray._private.worker._global_node
    for kind, process in node.dead_processes():
        code = process.returncode
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return f"Ray's {kind} {how}"
    return None


def deploy_config(path: Path) -> None:
    """`serve run`, in this process. Ray has no Python API that takes a whole Serve config."""
    from ray.serve.scripts import cli  # here, since only the launcher needs all that it imports

    cli(["run", str(path), "--non-blocking"], standalone_mode=False)


def drain_proxies(timeout_s: float) -> int:
    """Make every proxy refuse new requests, and return how many are open. It may be repeated."""
    client: Any = _get_global_client()
    actors = ray.get(client._controller.get_proxies.remote(), timeout=timeout_s)
    counts = [actor.__ray_call__.remote(_drain_proxy) for actor in actors.values()]
    return sum(ray.get(counts, timeout=timeout_s))


def _drain_proxy(actor: Any) -> int:
    """Runs in a proxy. Each new request gets what a draining node tells a health check: 503."""
    proxies = [proxy for proxy in (actor.http_proxy, actor.grpc_proxy) if proxy]
    health_check = SimpleNamespace(is_health_request=True, route_path="")
    for proxy in proxies:
        proxy.update_draining(True)
        answer = proxy._get_health_or_routes_reponse
        proxy._get_response_handler_info = lambda _, answer=answer: answer(health_check)
    return sum(proxy._ongoing_requests for proxy in proxies)
