"""What the cluster files promise. Nothing here reaches a cloud: these parts of Ray only read."""

import copy
import re
import shlex
import subprocess
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import with_head_node_ip
from ray.autoscaler.sdk import get_docker_host_mount_location
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.serve.schema import ServeDeploySchema

from serve_app.config import parse_config
from serve_app.planning.gpus import NODE_GPUS, Cluster, assign_gpus
from tests.support.server import ROOT


def read(name):
    return yaml.safe_load((ROOT / name).read_text())


[RAY] = re.findall(r"^ray==(\S+)", (ROOT / "constraints.txt").read_text(), re.M)
CUDA_IMAGE = f"rayproject/ray:{RAY}-py311-cu130"
SERVE, RAY_SERVICE = read("cluster/serve.yaml"), read("examples/rayservice.yaml")
KUBERNETES_SERVE = yaml.safe_load(RAY_SERVICE["spec"]["serveConfigV2"])
GPU_FILES = ["cluster.yaml", "examples/gcp.yaml"]
AWS_FILES = ["cluster.yaml", "examples/aws_cpu.yaml"]
with_gpus = pytest.mark.parametrize("cluster", GPU_FILES, indirect=True)


@pytest.fixture(params=[*GPU_FILES, "examples/aws_cpu.yaml"])
def cluster(request):
    """The file as Ray's autoscaler sees it: validated, and with the provider's defaults."""
    return AutoscalingConfig(read(request.param), skip_content_hash=True)


def commands(cluster):
    kinds = "head_setup", "worker_setup", "head_start_ray", "worker_start_ray", "initialization"
    return [command for kind in kinds for command in cluster.get_config(f"{kind}_commands")]


def is_spot(node_type):
    return "spot" in str(node_type["node_config"]).lower()


@with_gpus
def test_a_steady_head_and_gpu_workers_from_zero(cluster):
    workers = dict(cluster.get_config("available_node_types"))
    head = workers.pop(cluster.get_head_node_type())
    assert not is_spot(head) and "GPU" not in head["resources"]
    for worker in workers.values():
        assert worker["min_workers"] == 0 and worker["resources"]["GPU"] >= 1
        assert "tokenray_frontend" not in worker["resources"]
    first, *others = sorted(workers.values(), key=lambda worker: -worker["priority"])
    assert not is_spot(first) and any(map(is_spot, others))


def test_every_node_says_how_many_gpus_the_largest_has(cluster):
    node_types = cluster.get_config("available_node_types").values()
    most = max(node_type["resources"].get("GPU", 0) for node_type in node_types)
    starts = [command for command in commands(cluster) if "ray start" in command]
    assert [f"{NODE_GPUS}={most} ray start" in command for command in starts] == [True, True]


def test_nothing_is_opened_to_the_internet(cluster):
    assert cluster.get_config("auth_mode") == "token"
    assert "security_group" not in cluster.get_config("provider")
    assert not any("0.0.0.0" in command for command in commands(cluster))
    assert SERVE["http_options"]["host"] == "127.0.0.1" and "grpc_options" not in SERVE


def test_versions_are_the_tested_ones(cluster):
    for name, node_type in cluster.get_config("available_node_types").items():
        has_gpu = "GPU" in node_type["resources"]
        expected = CUDA_IMAGE if has_gpu else f"rayproject/ray:{RAY}-py311-cpu"
        assert cluster.get_docker_config(name)["image"] == expected
    installs = [command for command in commands(cluster) if "pip install" in command]
    assert all(re.search(r"--constraint \S*constraints.txt", command) for command in installs)
    assert sum("--editable '.[cloud]'" in command for command in installs) == 2  # head and workers


def test_the_cloud_libraries_are_pinned():
    """Otherwise pip keeps the image's copies, where those are new enough for `cloud`."""
    pins = (ROOT / "constraints.txt").read_text().lower()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in project["optional-dependencies"]["cloud"]:
        assert f"\n{Requirement(requirement).name}==" in pins


def test_each_set_up_ends_with_the_check_of_its_role(cluster):
    head = cluster.get_config("head_setup_commands")[-1]
    deployed = cluster.get_config("head_start_ray_commands")[-1].split()[-1]
    cloud = cluster.get_config("provider")["type"]
    assert head.endswith(f"check_node.py --cloud={cloud} --serve-config {deployed}")
    worker = cluster.get_config("worker_setup_commands")[-1]
    has_gpus = "GPU" in str(cluster.get_config("available_node_types"))
    assert worker.endswith("check_node.py --gpu" if has_gpus else "check_node.py")


def test_only_workers_start_the_watch_for_the_head(cluster, tmp_path):
    # Where Ray keeps the mounts on the machine, as this folder's path and the rest of that.
    mounts = get_docker_host_mount_location(cluster.get_config("cluster_name"))
    script = tmp_path / f".{mounts}/~/tokenray/cluster/watch_head.py"
    script.parent.mkdir(parents=True)
    script.touch()
    first = cluster.get_config("initialization_commands")[0]
    harmless = first.replace("sudo", "echo").replace(" /tmp/", f" {tmp_path}/tmp/")
    assert subprocess.check_output(["bash", "-c", harmless], env={}) == b""
    [on_a_worker] = with_head_node_ip([harmless], "10.0.0.1")
    started = subprocess.check_output(["bash", "-c", on_a_worker], text=True)
    assert started == f"systemd-run python3 {script} 10.0.0.1\n"


@pytest.mark.parametrize("cluster", AWS_FILES, indirect=True)
def test_a_worker_that_switches_itself_off_leaves_no_disk(cluster):
    for name, node_type in cluster.get_config("available_node_types").items():
        behaviour = node_type["node_config"].get("InstanceInitiatedShutdownBehavior")
        assert behaviour == (None if name == cluster.get_head_node_type() else "terminate")


def test_commands_parse_and_name_files_that_are_copied(cluster):
    script = "\n".join(commands(cluster))
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    mounts = cluster.get_config("file_mounts")
    assert mounts["~/tokenray"] == "."
    paths = re.findall(r"~/tokenray/(\S+)", script)
    assert paths and all((ROOT / path).is_file() for path in paths)
    application = SERVE["applications"][0]
    token = application["runtime_env"]["env_vars"]["HF_TOKEN_PATH"]
    for secret in token, application["args"]["api_keys_file"]:
        assert secret.rpartition("/")[0] in mounts


@with_gpus
def test_workers_watch_for_their_own_clouds_notice(cluster):
    words = shlex.split(cluster.get_worker_start_ray_commands()[-1])
    cloud = words[words.index("~/tokenray/cluster/watch_spot.py") + 1]
    assert cloud == cluster.get_config("provider")["type"]


@pytest.mark.parametrize("config", [SERVE, KUBERNETES_SERVE])
def test_serve_configs_are_valid_and_keep_streams_on_the_head(config):
    schema = ServeDeploySchema.model_validate(config)
    assert schema.proxy_location == "HeadOnly"
    settings = parse_config(schema.applications[0].args)
    assert settings.api_keys_file
    assert all(model.gpu_share for model in assign_gpus(settings.models, Cluster(1, 4)))


def test_serve_settings_agree():
    def variables(config):
        parts = config["controller_options"], config["applications"][0]
        return [part["runtime_env"]["env_vars"].items() for part in parts]

    local = read("serve_config.yaml")
    for ours, theirs in zip(variables(SERVE), variables(local), strict=True):
        assert ours >= theirs
    assert SERVE["logging_config"] == local["logging_config"]
    on_every_interface = SERVE["http_options"] | {"host": "0.0.0.0"}
    expected = copy.deepcopy(SERVE) | {"http_options": on_every_interface}
    # Kubernetes has the config in its resource, and in no file.
    assert expected["applications"][0]["args"].pop("config_file") == "~/tokenray/cluster/serve.yaml"
    assert expected == KUBERNETES_SERVE
    for_cpus = read("cluster/serve_cpu.yaml")
    for key in "config_file", "models":
        for_cpus["applications"][0]["args"][key] = SERVE["applications"][0]["args"][key]
    assert for_cpus == SERVE


def test_the_ray_service():
    spec = RAY_SERVICE["spec"]["rayClusterConfig"]
    resource = {"metadata": RAY_SERVICE["metadata"], "spec": spec}
    config = _derive_autoscaling_config_from_ray_cr(resource)  # which validates it
    workers = config["available_node_types"]
    assert not workers.pop(config["head_node_type"])["resources"].get("GPU")
    assert [worker["min_workers"] for worker in workers.values()] == [0]
    most = max(worker["resources"]["GPU"] for worker in workers.values())
    for group in spec["headGroupSpec"], *spec["workerGroupSpecs"]:
        [container] = group["template"]["spec"]["containers"]
        assert {"name": NODE_GPUS, "value": str(most)} in container["env"]
        assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/home/ray/secrets"]
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert spec["rayVersion"] == RAY
    drain_s = parse_config(KUBERNETES_SERVE["applications"][0]["args"]).limits.drain_s
    assert RAY_SERVICE["spec"]["rayClusterDeletionDelaySeconds"] >= drain_s
    assert f"FROM {CUDA_IMAGE}\n" in (ROOT / "examples/Dockerfile").read_text()
