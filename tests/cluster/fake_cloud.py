"""cluster.yaml on Ray's real autoscaler, with nodes that are processes on this machine."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests
import yaml
from huggingface_hub.constants import HF_HOME
from ray.autoscaler._private.fake_multi_node import node_provider as fake

from serve_app.launcher.local_ray import RAY_DEFAULTS
from tests.cluster.metadata_service import metadata_service
from tests.cluster.service import TIMEOUT_S, eventually
from tests.support.server import BIN, ROOT, free_port

HEAD = fake.FAKE_HEAD_NODE_ID
_RAY_TIMING = {
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    # A lost node is noticed sooner than Ray would, but a new one has as long to start.
    "RAY_health_check_initial_delay_ms": "15000",
    "RAY_health_check_period_ms": "1000",
    "RAY_metrics_report_interval_ms": "1000",
    "RAY_raylet_start_wait_time_s": "180",  # other tests run beside it
}


class FakeCloud:
    def __init__(self, home, environment):
        self.home, self.token = home, secrets.token_hex(32)
        self.gcs_port, self.dashboard_port = free_port(), free_port()
        self.config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
        self.environment = os.environ | RAY_DEFAULTS | _RAY_TIMING | environment
        self.environment.pop("RAY_ADDRESS", None)
        self.environment |= {
            "HOME": str(home),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "HF_HOME": HF_HOME,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_DASHBOARD_ADDRESS": f"http://127.0.0.1:{self.dashboard_port}",
            "AUTOSCALER_METRIC_PORT": str(free_port()),
            "DASHBOARD_METRIC_PORT": str(free_port()),
            "RAY_FAKE_CLUSTER": "1",
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD,
            # What `ray up` would set.
            "RAY_AUTH_MODE": self.config["auth_mode"],
            "RAY_AUTH_TOKEN": self.token,
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": HEAD,
        }
        self.set_idle_timeout(minutes=self.config["idle_timeout_minutes"])

    def set_idle_timeout(self, minutes):
        """Write the autoscaler's config, which it reads again on every round."""
        node_types = dict(self.config["available_node_types"])
        node_types[fake.FAKE_HEAD_NODE_TYPE] = node_types.pop(self.config["head_node_type"])
        config = {
            "cluster_name": "fake",
            "max_workers": self.config["max_workers"],
            "idle_timeout_minutes": minutes,
            "head_node_type": fake.FAKE_HEAD_NODE_TYPE,
            "available_node_types": node_types,
            "file_mounts": {},
            "cluster_synced_files": [],
            **{f"{nodes}setup_commands": [] for nodes in ("", "head_", "worker_")},
            "provider": {
                "type": "external",
                "module": f"{fake.__name__}.FakeMultiNodeProvider",
                "gcs_address": f"127.0.0.1:{self.gcs_port}",
                "head_node_id": HEAD,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "launch_multiple": True,
            },
        }
        # With this file in its HOME, Ray also does not ask the metadata addresses where it runs.
        (self.home / "next.yaml").write_text(yaml.safe_dump(config))
        (self.home / "next.yaml").replace(self.home / "ray_bootstrap_config.yaml")

    def head_command(self, program):
        [command] = [c for c in self.config["head_start_ray_commands"] if program in c]
        assert "ray stop" not in command, "that would end every Ray on this machine"
        return command

    def start_head(self):
        options = (
            f"--block --num-gpus=0 --port={self.gcs_port} --dashboard-port={self.dashboard_port} "
            f"--metrics-export-port={free_port()} --ray-client-server-port={free_port()} "
            "--dashboard-agent-listen-port=0 --min-worker-port=0 --max-worker-port=0"
        )
        with (self.home / "log").open("w") as log:
            self.process = psutil.Popen(
                ["bash", "-c", f"{self.head_command('ray start')} {options}"],
                env=self.environment,
                cwd=self.home,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def deploy(self, serve_config):
        def started():
            log = (self.home / "log").read_text()
            assert self.process.poll() is None, log
            return "Ray runtime started" in log

        eventually(started)
        path = self.home / "tokenray/cluster/serve.yaml"
        path.parent.mkdir(parents=True)
        path.write_text(yaml.safe_dump(serve_config))
        command = ["bash", "-c", self.head_command("serve deploy")]
        subprocess.run(command, env=self.environment, cwd=self.home, check=True, timeout=TIMEOUT_S)

    def ask_ray(self, path):
        return self._get(self.environment["RAY_DASHBOARD_ADDRESS"] + path).json()

    def _get(self, url):
        response = requests.get(url, headers={"Authorization": f"Bearer {self.token}"}, timeout=60)
        response.raise_for_status()
        return response

    def workers(self):
        nodes = self.ask_ray("/api/v0/nodes?detail=1")["data"]["result"]["result"]
        return {n["node_id"]: n for n in nodes if n["state"] == "ALIVE" and n["node_id"] != HEAD}

    def scrape(self):
        """Each node's metrics, found as prometheus-nodes.yaml finds them."""
        [job] = yaml.safe_load((ROOT / "monitoring/prometheus-nodes.yaml").read_text())[
            "scrape_configs"
        ]
        [path] = job["file_sd_configs"][0]["files"]
        groups = json.loads((self.home / Path(path).relative_to("/tmp")).read_text())
        assert job["authorization"]["credentials_file"]
        for target in (target for group in groups for target in group["targets"]):
            with suppress(requests.ConnectionError):  # a node that has just left
                yield self._get(f"http://{target}/metrics").text

    def give_spot_notice(self, node):
        with metadata_service("aws", [200]) as url:
            watcher = [sys.executable, ROOT / "cluster/watch_spot.py", "aws", url]
            options = [f"--address=127.0.0.1:{self.gcs_port}", f"--node-id={node}"]
            subprocess.run(watcher + options, env=self.environment, check=True, timeout=TIMEOUT_S)

    def pull_the_plug(self, node):
        def is_its_raylet(process):
            with suppress(psutil.Error):
                return process.name() == "raylet" and f"--node_id={node}" in process.cmdline()

        [raylet] = filter(is_its_raylet, self.process.children(recursive=True))
        _kill_with_descendants(raylet)


@contextmanager
def fake_cloud(**environment):
    home = Path(tempfile.mkdtemp(dir="/tmp"))  # short, since Ray's socket paths have a limit
    cloud = FakeCloud(home, environment)
    cloud.start_head()
    try:
        yield cloud
    finally:
        with suppress(psutil.NoSuchProcess):
            _kill_with_descendants(cloud.process)
        cloud.process.wait()
        shutil.rmtree(home, ignore_errors=True)


def _kill_with_descendants(root):
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
