"""Runs a Serve config on a Ray of its own, which stays on this machine."""

import os
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from serve_app.errors import SetupError, describe_invalid, naming_model

# Ray reads these when it is imported, which is why this module imports it late.
_LOCAL_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address 127.0.0.1
}


def serve_config(path: Path) -> None:
    """Serve until interrupted. Raises SetupError if the config cannot be served."""
    os.environ.update(_LOCAL_RAY)
    from ray.serve.scripts import cli as serve_cli

    http = _check(path).http_options
    with _local_ray():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's crash report
        serve_cli(["run", str(path), "--non-blocking"], standalone_mode=False)
        _wait_until_running()
        print(f"Tokenray is serving at http://{http.host}:{http.port}", flush=True)
        while True:
            time.sleep(3600)


@contextmanager
def _local_ray() -> Iterator[None]:
    import ray

    # Ray asks the cloud metadata addresses where it runs, unless its HOME holds this file.
    # Its workers get the real HOME back, for the caches and for `~` in paths.
    home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="tokenray-") as private_home:
        Path(private_home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = private_home
        os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(32).hex())
        try:
            ray.init(
                address="local",
                namespace="serve",
                include_dashboard=False,
                runtime_env={"env_vars": {"HOME": home}},
            )
            yield
        finally:
            ray.shutdown()
            os.environ["HOME"] = home


def _check(path: Path) -> Any:
    """Find what can be found before Ray starts, and download the weights with a progress bar."""
    from ray.serve.schema import ServeDeploySchema

    from serve_app.app import bind, describe_all

    try:
        with path.open(encoding="utf-8") as file:
            config = ServeDeploySchema.model_validate(yaml.safe_load(file))
    except ValidationError as error:
        raise SetupError(": ".join(filter(None, [str(path), *describe_invalid(error)]))) from None
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    _check_port(config.http_options.host, config.http_options.port)
    for application in config.applications:
        if application.import_path.replace(":", ".") == "serve_app.build":
            settings, specs = describe_all(application.args)
            bind(settings, specs)
            for spec in specs:
                with naming_model(spec.card.name):
                    spec.checkpoint.weights_folder(progress=True)
    return config


def _check_port(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SetupError(f"cannot listen on {host}:{port}: {reason}") from None


def _wait_until_running() -> None:
    from ray import serve

    from serve_app.deployments.status import failure_line

    while True:
        applications = serve.status().applications.values()
        for application in applications:
            if application.status == "DEPLOY_FAILED":
                parts = application.deployments.values()
                failed = [part.message for part in parts if part.status == "DEPLOY_FAILED"]
                raise SetupError(failure_line(failed[0] if failed else application.message))
        if all(application.status == "RUNNING" for application in applications):
            return
        time.sleep(0.2)
