"""`tokenray check cluster.yaml`: what would keep `ray up` from serving. It asks no cloud."""

import importlib.metadata
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from serve_app.config import parse_config
from serve_app.deployments.ray_internals import prepared_cluster_file
from serve_app.errors import SetupError
from serve_app.launcher.document import Document, Flags
from serve_app.planning.gpus import NODE_GPUS, Cluster, assign_gpus

_PLACEHOLDER = "FILL-IN"


def is_cluster_file(document: Document) -> bool:
    return "applications" not in document.content and "provider" in document.content


def check_cluster_file(document: Document) -> None:
    """Prints every problem, and then raises SetupError if there was one."""
    try:
        cluster = ClusterFile(prepared_cluster_file(document.content))
    except ValueError as error:
        raise SetupError(f"{document.origin}: {error}") from None
    problems = [*_placeholders(document.content), *cluster.problems()]
    for line in [*problems, *cluster.warnings()]:
        print(f"{document.origin}: {line}", file=sys.stderr)
    if problems:
        raise SetupError(f"{document.origin} is not ready for `ray up`")
    print(
        f"{document.origin} is ready for `ray up`. Its cloud's images and quotas are not checked."
    )


class ClusterFile:
    """A cluster file with Ray's defaults. As for `ray up`, paths start at the current folder."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self._content = content
        self._mounts = {
            PurePosixPath(there): Path(here).expanduser()
            for there, here in content["file_mounts"].items()
        }
        node_types = content["available_node_types"].values()
        self._resources = [node_type.get("resources", {}) for node_type in node_types]
        self._node_gpus = max(resources.get("GPU", 0) for resources in self._resources)

    def problems(self) -> Iterator[str]:
        for here in self._mounts.values():
            if not here.exists():
                yield f"file_mounts: {here} does not exist"
        if self._content.get("auth_mode") != "token":
            yield "without 'auth_mode: token', whoever reaches Ray's ports can run code there"
        if "ray-wheels/latest" in self._commands("setup_commands"):
            yield "without 'setup_commands', Ray installs its nightly build, and not Tokenray"
        yield from self._wrong_images()
        for key in "head_start_ray_commands", "worker_start_ray_commands":
            if not re.search(rf"\b{NODE_GPUS}=[\"']?{self._node_gpus:g}\b", self._commands(key)):
                largest = "the GPUs of the largest node type"
                yield f"{key} must set {NODE_GPUS}={self._node_gpus:g}, {largest}"
        deploys = re.findall(r"serve deploy (\S+)", self._commands("head_start_ray_commands"))
        for path in deploys:
            try:
                self._check_serve_config(path)
            except SetupError as error:
                yield str(error)

    def warnings(self) -> Iterator[str]:
        for here in self._mounts.values():
            for marker in here.glob("*/pyvenv.cfg"):
                yield (
                    f"warning: each `ray up` reads all of {marker.parent}, even if it is not "
                    "copied. Run it from a clone that has no environment"
                )

    def _wrong_images(self) -> Iterator[str]:
        ours = importlib.metadata.version("ray")
        for key, image in self._content["docker"].items():
            match = re.match(r"rayproject/ray:([^-]+)", str(image))
            if match and match[1] != ours:
                yield f"docker.{key} has Ray {match[1]}, but this Tokenray runs on {ours}"

    def _check_serve_config(self, path: str) -> None:
        source = self._source_of(path)
        if not source.is_file():
            raise SetupError(f"the head deploys {path}, but there is no {source}")
        document = Document.load([str(source)], Flags())
        document.validated()
        for args in document.all_args:
            config = parse_config(args)
            total_gpus = float("inf") if self._node_gpus else 0
            assign_gpus(config.models, Cluster(self._node_gpus, total_gpus))
            cores = max(resources.get("CPU", float("inf")) for resources in self._resources)
            for model in config.models:
                if (model.cpus or 0) > cores:
                    raise SetupError(
                        f"model {model.name!r}: it asks for 'cpus: {model.cpus:g}', "
                        f"but no node type has more than {cores:g}"
                    )
            if config.api_keys_file:
                args["api_keys_file"] = str(self._source_of(config.api_keys_file))
        if warning := document.exposure_warning():  # which also reads the keys
            raise SetupError(warning)

    def _source_of(self, path: str) -> Path:
        """The file on this machine that is copied to a path on the nodes."""
        for there in sorted(self._mounts, reverse=True):  # a folder's own mount before its parent's
            if PurePosixPath(path).is_relative_to(there):
                return self._mounts[there] / PurePosixPath(path).relative_to(there)
        raise SetupError(f"nothing in file_mounts puts {path} on the nodes")

    def _commands(self, key: str) -> str:
        return "\n".join(self._content[key])


def _placeholders(value: Any, path: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _placeholders(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _placeholders(item, f"{path}[{index}]")
    elif _PLACEHOLDER in str(value):
        yield f"{path} is not filled in"
