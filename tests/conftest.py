import gc
import os

import pytest
import torch
from hypothesis import settings

from serve_app.kernels.cpu.team import Team
from serve_app.weights.files import ModelFiles

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # its threads spin while they wait for one that has lost its core

gc.set_threshold(10_000)  # at the usual 700, collecting takes a tenth of the tests' time

STARTS_RAY = (
    "server/",
    "cluster/test_fake_nodes",
    "cluster/test_three_hosts",
    "launcher/test_serving",
    "test_scaling",
    "test_managing",
    "test_monitoring",
    "test_retrieval",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests have two workers. One takes all that start Ray, since two Rays starve a laptop."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        item.add_marker(pytest.mark.xdist_group("ray" if starts_ray(item) else item.path.stem))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports what it still holds as leaked


def pytest_runtest_setup(item):
    torch.default_generator.manual_seed(0)  # or random weights would depend on the tests before
    # Ray's tests are the longest chain, and the only ones with time-outs, so others give way.
    if "PYTEST_XDIST_WORKER" in os.environ and not starts_ray(item):
        os.nice(max(0, 5 - os.nice(0)))


def starts_ray(item):
    return item.nodeid.removeprefix("tests/").startswith(STARTS_RAY)


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real model."""
    from tests.support.models import SMOLLM  # needs packages that tests/gpu runs without

    return ModelFiles.locate(SMOLLM).weights_folder()


@pytest.fixture(scope="session")
def faults(tmp_path_factory):
    from tests.support.faulty import Faults

    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="session")
def team():
    return Team(2)
