"""`tokenray check` on cluster files, in a copy of those that a checkout has."""

import shutil

import pytest

from tests.support.cli import refusal, run
from tests.support.server import ROOT


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    for folder in "cluster", "examples":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "cluster.yaml", tmp_path)
    (tmp_path / ".config/tokenray/secrets").mkdir(parents=True)
    (tmp_path / ".config/tokenray/secrets/api_keys").write_text("a-key\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def problems(name):
    result = run("check", name)
    *lines, last = result.stderr.splitlines()
    assert (result.exit_code, last) == (1, f"tokenray: {name} is not ready for `ray up`")
    return [line.removeprefix(f"{name}: ") for line in lines]


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("cluster.yaml", "available_node_types.head.node_config.ImageId"),
        ("examples/aws_cpu.yaml", "available_node_types.head.node_config.ImageId"),
        ("examples/gcp.yaml", "provider.project_id"),
    ],
)
def test_a_shipped_file_lacks_only_what_is_to_be_filled_in(name, first, checkout):
    assert problems(name)[0] == f"{first} is not filled in"
    replace(checkout / name, "FILL-IN", "abc123")
    replace(checkout / name, "\n", "\r\n")
    result = run("check", name)
    assert (result.exit_code, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("file", "old", "new", "problem"),
    [
        ("cluster.yaml", "# SecurityGroupIds", "SecurityGroupIds", "Ids[0] is not filled in"),
        ("cluster.yaml", "auth_mode: token", "", "can run code"),
        ("cluster.yaml", "GPU: 1}", "GPU: 4}", "must set TOKENRAY_NODE_GPUS=4"),
        ("cluster.yaml", "NODE_GPUS=1", "NODE_GPUS=10", "must set TOKENRAY_NODE_GPUS=1,"),
        ("cluster.yaml", "ray:2.61.0-py311-cpu", "ray:latest", "head_image has Ray latest"),
        ("cluster.yaml", "\nsetup_commands:", "\ncluster_synced_files:", "nightly"),
        ("cluster.yaml", "tokenray/secrets", "tokenray/absent", "absent does not exist"),
        ("cluster.yaml", "~/secrets:", "~/other:", "puts ~/secrets/api_keys on the nodes"),
        ("cluster.yaml", "cluster/serve.yaml", "cluster/srve", "there is no cluster/srve"),
        ("cluster/serve.yaml", "gpu: 0.5", "gpu: 2", "no node has more than 1 GPUs"),
        ("cluster/serve.yaml", "gpu: 0.5", "cpus: 9", "no node type has more than 8"),
        ("cluster/serve.yaml", "gpu: 0.5", "gpus: 1", "did you mean"),
        (".config/tokenray/secrets/api_keys", "a-key", "", "holds no key"),
    ],
)
def test_a_mistake_is_named(file, old, new, problem, checkout):
    replace(checkout / "cluster.yaml", "ami-FILL-IN", "ami-0123")
    replace(checkout / file, old, new)
    assert problem in problems("cluster.yaml")[0]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("max_workers: 4", "max_worker: 4", "'max_worker' was unexpected"),
        ("min_workers: 0", "min_workers: none", "min_workers: 'none' is not of type"),
        ("head_node_type: head", "head_node_type: boss", "head_node_type"),
        ("type: aws", "type: amazon", "amazon"),
    ],
)
def test_what_ray_refuses_is_one_line(old, new, problem, checkout):
    replace(checkout / "cluster.yaml", old, new)
    assert problem in refusal("check", "cluster.yaml")


def test_an_environment_in_the_checkout_is_a_warning(checkout):
    replace(checkout / "cluster.yaml", "FILL-IN", "abc123")
    (checkout / ".venv").mkdir()
    (checkout / ".venv/pyvenv.cfg").touch()
    result = run("check", "cluster.yaml")
    assert result.exit_code == 0 and "reads all of .venv" in result.stderr
