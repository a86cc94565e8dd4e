"""Perplexity of a model as Tokenray serves it."""

import math
import statistics
from collections.abc import Sequence

from serve_app.assemble import load_engine
from serve_app.description import describe_model
from serve_app.engine.config import EngineConfig
from serve_app.types import Job, SamplingParams


def perplexity(config: EngineConfig, passages: Sequence[Sequence[int]]) -> float:
    engine = load_engine(describe_model(config))
    scoring = SamplingParams(logprobs=0, score_prompt=True)
    sequences = [engine.add(Job(tokens, scoring, task="score")) for tokens in passages]
    while not engine.idle:
        engine.step()
    scores = [score for sequence in sequences for score in sequence.progress.prompt_scores]
    return math.exp(-statistics.fmean(score.logprob for score in scores))
