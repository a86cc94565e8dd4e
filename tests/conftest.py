import os

import pytest
import torch
from hypothesis import settings

from serve_app.kernels.cpu.team import Team
from serve_app.weights.checkpoint import Checkpoint

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real model."""
    from tests.support.models import SMOLLM  # needs packages that tests/gpu runs without

    return Checkpoint.locate(SMOLLM).weights_folder()


@pytest.fixture(scope="session")
def team():
    return Team(2)
