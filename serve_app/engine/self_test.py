"""Telling a bad request from a bad model: a job that any working model can compute."""

from dataclasses import replace

import numpy as np

from serve_app.engine.batch import Batch, Chunk
from serve_app.engine.runner import Runner
from serve_app.engine.sampling import NO_TOKEN, SampleRows
from serve_app.engine.sequence import Sequence
from serve_app.types import Job, SamplingParams

_JOB = Job([0, 0], SamplingParams(seed=0))
_SEQUENCE_ID = -1  # the scheduler's own start at 0


class ModelFailedError(Exception):
    """The model can no longer compute any request, as after a fault of its device."""


def run_self_test(runner: Runner, block: int) -> None:
    """Prefill and decode in a spare block. A GPU takes a different path for each."""
    prefill = _first_chunk(runner, block)
    decode = replace(prefill, tokens=[0], start=len(_JOB.prompt))
    try:
        for chunk in (prefill, decode):
            rows = SampleRows([Sequence(_JOB, runner.max_context)])
            tokens, _ = runner.sampler.sample(runner.forward(Batch.pack([chunk])), rows)
            if tokens == [NO_TOKEN]:
                raise ArithmeticError("its logits are not finite")
    finally:
        runner.release(_SEQUENCE_ID)


def run_pooling_self_test(runner: Runner, block: int) -> None:
    chunk = _first_chunk(runner, block)
    if not np.isfinite(runner.forward(Batch.pack([chunk]))).all():
        raise ArithmeticError("its hidden states are not finite")


def _first_chunk(runner: Runner, block: int) -> Chunk:
    spec = runner.cache_spec
    spare = [spec.window_blocks] if spec.window else []
    return Chunk(_JOB.prompt, 0, [block], 1, _JOB, _SEQUENCE_ID, window_blocks=spare)
