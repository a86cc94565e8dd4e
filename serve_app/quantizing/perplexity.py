"""Perplexity of a model as Tokenray serves it."""

import math
import statistics
from collections.abc import Sequence

from serve_app.catalog import describe
from serve_app.config import ModelConfig
from serve_app.runners.loading import load_engine
from serve_app.types import Job, SamplingParams


def perplexity(config: ModelConfig, passages: Sequence[Sequence[int]]) -> float:
    engine = load_engine(describe(config))
    scoring = SamplingParams(max_tokens=0, logprobs=0, score_prompt=True)
    sequences = [engine.add(Job(tokens, scoring)) for tokens in passages]
    while not engine.idle:
        engine.step()
    scores = [score for sequence in sequences for score in sequence.progress.prompt_scores]
    return math.exp(-statistics.fmean(score.logprob for score in scores))
