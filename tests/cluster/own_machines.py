"""The systemd units of examples/, on hosts that are namespaces."""

import os
import secrets
import subprocess
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import requests
import yaml
from huggingface_hub.constants import HF_HOME

from serve_app.launcher.local_ray import RAY_DEFAULTS
from tests.cluster.hosts import network_of
from tests.support.server import BIN, ROOT

WORKERS = "one", "two"
_INSTALLED = "/home/tokenray/tokenray/.venv/bin"
_RAY_TIMING = {
    # A lost node is given up in half the usual time, and a new one has longer to start.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "5000",
    "RAY_raylet_start_wait_time_s": "180",
}


class OwnMachines:
    """A head and two workers. `home` is the head's."""

    def __init__(self, network, environment):
        self.network = network
        self.home = network.disk("head")
        self.token = secrets.token_hex(32)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        self._environment = inherited | RAY_DEFAULTS | _RAY_TIMING | environment
        self._environment |= {
            "HOME": str(network.home),
            "PYTHONPATH": str(ROOT),
            "HF_HOME": HF_HOME,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_TMPDIR": str(network.home),
            "RAY_USAGE_STATS_ENABLED": "0",
        }

    def start(self, name):
        """As systemd would, which also ends what a unit leaves behind before it starts it again."""
        disk = self.network.disk(name)
        # With this file in its HOME, Ray does not ask the cloud metadata addresses where it runs.
        (disk / "ray_bootstrap_config.yaml").write_text("{}")
        (disk / ".ray").mkdir()
        (disk / ".ray/auth_token").write_text(self.token)
        unit, environment = self._unit("head" if name == "head" else "worker")
        assert unit["Restart"] == "always"
        # With no route out, Ray cannot find its own address.
        options = f"--node-ip-address={self.network.addresses[name]} --object-store-memory={2**27}"
        # Ray would give its agents 15 s to choose these, which is too little on a busy machine.
        options += " --dashboard-agent-grpc-port=9001 --runtime-env-agent-port=9002"
        if name != "head":
            options += " --num-cpus=1"
        once = f"unshare --pid --fork --mount-proc {unit['ExecStart']} {options}"
        with (disk / "log").open("w") as log:
            self.network.hosts[name].start(
                f"while true; do {once} || sleep 1; done",
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def deploy(self, serve_config):
        path = self.home / "tokenray/cluster/serve_cpu.yaml"
        path.parent.mkdir(parents=True)
        path.write_text(yaml.safe_dump(serve_config))
        unit, environment = self._unit("head")
        self.network.hosts["head"].run(unit["ExecStartPost"], env=environment)

    def ask_ray(self, path):
        token = {"Authorization": f"Bearer {self.token}"}
        response = requests.get(f"http://127.0.0.1:8265{path}", headers=token, timeout=60)
        response.raise_for_status()
        return response.json()

    def workers(self):
        """The name of each living worker's host, by its id in Ray."""
        names = {address: name for name, address in self.network.addresses.items()}
        nodes = self.ask_ray("/api/v0/nodes")["data"]["result"]["result"]
        alive = [node for node in nodes if node["state"] == "ALIVE" and not node["is_head_node"]]
        return {node["node_id"]: names[node["node_ip"]] for node in alive}

    def _unit(self, role):
        text = (ROOT / f"examples/tokenray-{role}.service").read_text()
        text = text.replace(_INSTALLED, str(BIN)).replace("FILL-IN", self.network.addresses["head"])
        unit = defaultdict(str)  # the values of a key that is repeated are a line each
        for key, _, value in (line.partition("=") for line in text.splitlines()):
            unit[key] = f"{unit[key]}\n{value}".strip()
        variables = dict(pair.split("=") for pair in unit["Environment"].split())
        return unit, self._environment | variables


@contextmanager
def own_machines(**environment):
    """Inside, 127.0.0.1 is the head, as through a tunnel."""
    with network_of("head", *WORKERS) as network, network.hosts["head"].network():
        machines = OwnMachines(network, environment)
        for name in network.hosts:
            machines.start(name)
        yield machines
