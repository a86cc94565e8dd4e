import pytest
from hypothesis import settings

from serve_app.kernels.cpu.team import Team
from serve_app.weights.checkpoint import Checkpoint
from tests.support.models import SMOLLM

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real model."""
    return Checkpoint.locate(SMOLLM).weights_folder()


@pytest.fixture(scope="session")
def team():
    return Team(2)
