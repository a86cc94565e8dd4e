"""Windowed layers give back their blocks. The fake runner here shows any block that is wrong."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.engine.cache_spec import CacheSpec
from serve_app.engine.core import Engine
from tests.support.fake_runner import BLOCK_SIZE, VOCABULARY, FakeRunner, continuation
from tests.support.families import LAYOUTS
from tests.support.models import engine_for, finish, greedy_reference, job, tiny_model

WINDOW = 6
TEXT = np.random.default_rng(0).integers(0, VOCABULARY, 60).tolist()


class WindowedRunner(FakeRunner):
    """Beside the layer that sees everything, it has one that reads its window's tokens back."""

    def __init__(self, window_blocks):
        super().__init__(block_count=256, max_step_tokens=8)
        self.cache_spec = CacheSpec((), BLOCK_SIZE, window=WINDOW, window_blocks=window_blocks)
        self.window_cache = np.full((window_blocks + 1, BLOCK_SIZE), 255, np.uint8)

    def forward(self, batch):
        logits = super().forward(batch)
        self.window_cache.ravel()[batch.slots(BLOCK_SIZE, windowed=True)] = batch.tokens
        for sequence, position in zip(batch.row_sequences, batch.positions, strict=True):
            seen = slice(max(0, position + 1 - WINDOW), position + 1)
            windowed = self.window_cache[batch.window_tables[sequence]].ravel()
            whole = self.cache[batch.block_tables[sequence]].ravel()
            assert windowed[seen].tolist() == whole[seen].tolist()
        return logits


def test_a_long_sequence_holds_no_more_than_its_window_and_a_step():
    engine = Engine(WindowedRunner(window_blocks=64), 4)
    sequence = engine.add(job(TEXT[:40], max_tokens=20))
    held = []
    while not engine.idle:
        engine.step()
        held.append(engine.scheduler.windows.pool.held)
    assert sequence.report().tokens == continuation(TEXT[:40], 20)
    assert (max(held[6:]), held[-1]) == (2, 0)  # the five before the next token span two


@pytest.mark.parametrize(("window_blocks", "cached"), [(64, 20), (5, 0)])
def test_a_prefix_is_reused_only_while_its_last_window_is_kept(window_blocks, cached):
    engine = Engine(WindowedRunner(window_blocks), 4)
    finish(engine, job(TEXT[:50], max_tokens=2))
    [answer] = finish(engine, job(TEXT[:22], max_tokens=5))
    assert (answer.cached_tokens, answer.tokens) == (cached, continuation(TEXT[:22], 5))


@settings(max_examples=40)
@given(
    st.integers(5, 14),
    st.lists(
        st.tuples(st.sampled_from([0, 7]), st.integers(1, 40), st.integers(1, 20)), max_size=6
    ),
)
def test_any_jobs_get_their_answers_from_few_window_blocks(window_blocks, asked):
    engine = Engine(WindowedRunner(window_blocks), 4)
    prompts = [(TEXT[start : start + length], count) for start, length, count in asked]
    answers = finish(engine, *(job(prompt, max_tokens=count) for prompt, count in prompts))
    assert [a.tokens for a in answers] == [continuation(*pair) for pair in prompts]
    assert engine.scheduler.windows.pool.held == 0


@pytest.mark.parametrize("runner", ["fused", "fused-gpu"])
def test_a_context_fits_that_would_not_if_every_layer_kept_it(runner, tmp_path):
    layout = LAYOUTS["gemma3_text"] | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "head_dim": 32,
        "max_position_embeddings": 1024,
    }
    model = tiny_model(tmp_path, "gemma3_text", **layout)
    token_bytes = 4 * 2 * 2 * 32 * 4  # layers, keys and values, heads, numbers, bytes
    engine = engine_for(tmp_path, runner=runner, max_batch=2, kv_cache_gb=512 * token_bytes / 2**30)
    prompt = np.random.default_rng(0).integers(3, 331, 900).tolist()
    [answer] = finish(engine, job(prompt, max_tokens=20))
    assert answer.tokens == greedy_reference(model, prompt, 20)
