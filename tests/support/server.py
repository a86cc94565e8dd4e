"""A real server, kept on this machine."""

import http.client
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import anthropic
import openai
import psutil
import requests
import yaml
from huggingface_hub.constants import HF_HOME
from websockets.sync.client import connect

from serve_app.launcher.local_ray import RAY_DEFAULTS

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
# The launcher forks Ray's workers, so its replicas start several times sooner than `serve run`'s.
LAUNCHER = ("tokenray", "serve", "--log", "-")
SERVE_RUN = ("serve", "run")

# Above the ports of Ray's workers, and below those that the system hands out. Many of Ray's
# servers ask the system for one, and could get ours before the proxy has bound it.
_PORTS = range(20_000, 32_768)
_unused_ports = iter(random.SystemRandom().sample(_PORTS, len(_PORTS)))


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("gave up waiting")
        time.sleep(0.05)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def process_named(server, title):
    for process in server.process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if title in "".join(process.cmdline()[:1]):
                return process
    raise LookupError(title)


def free_port():
    for port in _unused_ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def write_config(folder, models, grpc=False, **args):
    """The project's own serve_config.yaml, with other models and a free port."""
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    config["http_options"]["port"] = free_port()
    if grpc:
        config["grpc_options"] = yaml.safe_load((ROOT / "examples/jina.yaml").read_text())[
            "grpc_options"
        ]
        config["grpc_options"]["port"] = free_port()
    config["applications"][0]["args"] = {"models": [{"gpu": 0} | m for m in models], **args}
    path = Path(folder, "config.yaml")
    path.write_text(yaml.safe_dump(config))
    return path


class Clients:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)

    def get(self, path):
        return requests.get(self.url + path, timeout=60)

    def post(self, path, body=None, **options):
        return requests.post(self.url + path, json=body, timeout=120, **options)

    def put_model(self, name, **entry):
        return requests.put(f"{self.url}/admin/models/{name}", json=entry, timeout=300)

    def status(self, model):
        return self.get("/status").json()["models"][model]

    def send_unread(self, path="/v1/completions", headers=None, **body):
        """Send a request, and return its socket, open and unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("POST", path, json.dumps(body), headers or {})
        return connection.sock

    def socket(self, path, **options):
        return connect(f"ws://127.0.0.1:{self.port}{path}", proxy=None, **options)


class Server(Clients):
    def __init__(self, process, config, log):
        self.process, self._log = process, log
        settings = yaml.safe_load(config.read_text())
        super().__init__(settings["http_options"]["port"])
        self.grpc_port = settings.get("grpc_options", {}).get("port")

    @property
    def log(self):
        return self._log.read_text()

    def ingress_libraries(self):
        ingress = process_named(self, ":ingress")
        libraries = {Path(region.path).name for region in ingress.memory_maps()}
        assert any("tokenizers" in name or "pydantic" in name for name in libraries)
        return libraries

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, self.log
            with suppress(requests.RequestException, KeyError):
                models = self.get("/status").json()["models"].values()
                if all(model["state"] != "loading" for model in models):
                    return True
            time.sleep(0.5)

        wait_for(ready, 600)


@contextmanager
def running(config, command=LAUNCHER, **environment):
    home = Path(tempfile.mkdtemp(dir="/tmp"))  # short, since Ray's socket paths have a limit
    # With this file in its HOME, Ray does not ask the cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        **RAY_DEFAULTS,
        "HOME": str(home),
        "HF_HOME": HF_HOME,
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        "XDG_STATE_HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_raylet_start_wait_time_s": "180",  # other tests run beside it
        "PYTHONPATH": str(ROOT),  # for the runners in tests/support
        **environment,
    }
    with (home / "log").open("w") as log:
        arguments = [BIN / command[0], *command[1:], config]
        process = psutil.Popen(arguments, env=environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        yield Server(process, config, home / "log")
    finally:
        _stop(process)
        shutil.rmtree(home, ignore_errors=True)


def _stop(process):
    if process.poll() is not None:
        return
    family = [process, *process.children(recursive=True)]
    process.send_signal(signal.SIGTERM)
    for survivor in psutil.wait_procs(family, timeout=5)[1]:
        with suppress(psutil.NoSuchProcess):
            survivor.kill()
