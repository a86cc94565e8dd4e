"""From a model's config and folder to an engine that is ready to serve."""

from pathlib import Path

from serve_app.config import ModelConfig
from serve_app.engine.core import Engine
from serve_app.engine.sampler import Sampler
from serve_app.kernels.cpu.team import Team
from serve_app.runners.budget import thread_count
from serve_app.runners.fused.runner import FusedRunner
from serve_app.types import Job, SamplingParams


def load_engine(config: ModelConfig, folder: Path) -> Engine:
    team = Team(thread_count(config))
    engine = Engine(FusedRunner(folder, config, team), Sampler(team), config.max_batch)
    # Kernels compile, or load from disk, on first use. No request should wait for that.
    engine.add(Job([0], SamplingParams(max_tokens=1, seed=0)))
    engine.step()
    return engine
