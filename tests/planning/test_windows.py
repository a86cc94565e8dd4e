from hypothesis import given
from hypothesis import strategies as st

from serve_app.engine.cache_spec import AttentionShape, CacheSpec, LayerGroup
from serve_app.planning.windows import LayerBytes, share_with_windows

SHAPE = AttentionShape(8, 4, 256)
GEMMA = CacheSpec((LayerGroup((0, 1, 2, 3, 4), SHAPE, 1024), LayerGroup((5,), SHAPE)))
LAYERS = [LayerBytes("gpu", 1)] * 6


def test_a_window_that_no_context_outgrows_gets_no_blocks_of_its_own():
    assert share_with_windows(GEMMA, 500, LAYERS, 1024, 4, 256) == (GEMMA, 500)


def test_layers_that_see_everything_get_what_the_windows_do_not_need():
    spec, blocks = share_with_windows(GEMMA, 10_000, LAYERS, 131_072, 4, 256)
    assert spec.window_blocks == (4 + 16) * 65 + 16
    assert blocks == 60_000 - 5 * spec.window_blocks


@given(st.integers(1, 20_000), st.integers(1, 256), st.integers(1025, 131_072))
def test_both_pools_keep_to_the_budget_and_no_context_gets_shorter(blocks, max_batch, context):
    spec, others = share_with_windows(GEMMA, blocks, LAYERS, context, max_batch, 256)
    assert 5 * (spec.window_blocks or others) + others <= 6 * blocks
    assert others >= blocks
