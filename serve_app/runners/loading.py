"""From a model's spec to an engine that is ready to serve."""

import gc
import logging
from typing import TYPE_CHECKING

from serve_app.catalog import ModelSpec
from serve_app.engine.core import Engine
from serve_app.engine.draft_model import ModelDrafter
from serve_app.engine.ngrams import NgramDrafter
from serve_app.engine.runner import Runner
from serve_app.engine.sampler import LogitsReader, Sampler
from serve_app.engine.speculation import RowCosts, Speculator
from serve_app.errors import SetupError, UnsupportedError, first_line
from serve_app.runners.budget import Stored, available_memory, check_weights_fit
from serve_app.runners.registry import import_runner
from serve_app.runners.source import Source
from serve_app.types import Job, SamplingParams

if TYPE_CHECKING:  # the engine also runs where pydantic is not installed
    from serve_app.config import ModelConfig

logger = logging.getLogger(__name__)

_CPU_ROWS = RowCosts(cheap_rows=3, cheap=0.1, dear=0.18, most_rows=16)
_GPU_ROWS = RowCosts(cheap_rows=32, cheap=0.02, dear=0.03, most_rows=64)  # not measured
_DRAFT_CACHE_TOKENS = 16384
_LEAST_DRAFT_COST = 0.05  # however small a model is, its step has Python and sampling in it


def load_engine(spec: ModelSpec) -> Engine:
    source, config = Source.open(spec), spec.config
    # A draft model comes first, since on a GPU the model's cache takes all that is left.
    draft = _load_draft(spec.draft, source) if spec.draft and config.speculate else None
    engine = _warm_engine(spec, source)
    if not engine.runner.shares_blocks:  # its cache cannot forget a wrong guess
        if draft:
            raise SetupError(f"the {engine.runner.name} runner cannot use a 'draft'; leave it out")
    elif config.speculate:
        engine.speculator = Speculator(draft or NgramDrafter(), _row_costs(config))
    return engine


def _load_draft(spec: ModelSpec, target: Source) -> ModelDrafter:
    try:
        source = Source.open(spec, _DRAFT_CACHE_TOKENS)
        engine = _warm_engine(spec, source)
    except SetupError as error:
        raise SetupError(f"its draft {spec.card.name!r}: {error}") from None
    if not engine.runner.shares_blocks:
        raise SetupError(f"its draft {spec.card.name!r} needs the fused or the paged runner")
    size, target_size = (Stored.of(s.tensors).loaded_bytes(s.config) for s in (source, target))
    cost = max(_LEAST_DRAFT_COST, size / target_size)
    return ModelDrafter(engine.runner, engine.sampler, spec.config.max_batch, cost)


def _warm_engine(spec: ModelSpec, source: Source) -> Engine:
    if spec.config.compute_device == "cpu":
        check_weights_fit(spec.config, source.tensors, available_memory())
    runner = _first_able(spec.runners, source)
    engine = Engine(runner, _sampler(runner, source), spec.config.max_batch)
    # Kernels compile, or load from disk, on first use. No request should wait for that.
    sampling = SamplingParams(max_tokens=1, seed=0)
    sequence = engine.add(Job([0], sampling, encoder_decoder=spec.card.encoder_decoder))
    engine.step()
    if sequence.failure:
        raise SetupError(f"it fails on its first token: {first_line(sequence.failure)}")
    return engine


def _row_costs(config: "ModelConfig") -> RowCosts:
    if config.compute_device == "cpu":
        return _CPU_ROWS
    # A GPU's graphs, and its memory for sampling, are made for `max_batch` rows.
    return _GPU_ROWS._replace(most_rows=min(_GPU_ROWS.most_rows, config.max_batch))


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
