"""From a model's spec to an engine that is ready to serve."""

import gc
import logging

from serve_app.catalog import ModelSpec
from serve_app.engine.core import Engine
from serve_app.engine.runner import Runner
from serve_app.engine.sampler import LogitsReader, Sampler
from serve_app.errors import SetupError, UnsupportedError, first_line
from serve_app.runners.budget import available_memory, check_weights_fit
from serve_app.runners.registry import import_runner
from serve_app.runners.source import Source
from serve_app.types import Job, SamplingParams

logger = logging.getLogger(__name__)


def load_engine(spec: ModelSpec) -> Engine:
    source = Source.open(spec)
    if spec.config.compute_device == "cpu":
        check_weights_fit(spec.config, source.tensors, available_memory())
    runner = _first_able(spec.runners, source)
    engine = Engine(runner, _sampler(runner, source), spec.config.max_batch)
    # Kernels compile, or load from disk, on first use. No request should wait for that.
    sampling = SamplingParams(max_tokens=1, seed=0)
    engine.add(Job([0], sampling, encoder_decoder=spec.card.encoder_decoder))
    engine.step()
    return engine


def _sampler(runner: Runner, source: Source) -> LogitsReader:
    if runner.device == "cpu":
        return Sampler(source.team)
    from serve_app.engine.device_sampler import DeviceSampler  # brings torch with it

    return DeviceSampler()


def _first_able(paths: list[str], source: Source) -> Runner:
    for path in paths:
        runner_class = import_runner(path)
        try:
            runner: Runner = runner_class(source)
        except MemoryError as error:
            raise SetupError(f"it ran out of memory while loading: {first_line(error)}") from error
        except UnsupportedError as error:
            refusal = f"{runner_class.__name__} cannot serve it: {error}"
            logger.info("%s: %s", source.card.name, refusal)
        else:
            return runner
        gc.collect()  # the weights that it had loaded
    raise SetupError(refusal)
