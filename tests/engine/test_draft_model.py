from tests.support.drafting import CPU, draft_model, make
from tests.support.fake_runner import next_token
from tests.support.models import finish, job


def test_a_draft_model_drafts_sampled_tokens_and_computes_each_once():
    drafter = draft_model()
    engine = make(drafter)
    finish(engine, job([1, 2], max_tokens=60, temperature=1.0, seed=5, presence_penalty=0.5))
    assert engine.num_accepted_tokens == engine.num_draft_tokens > 45
    chunks = [chunk for [chunk] in drafter.runner.steps]
    positions = [start + i for start, size in chunks for i in range(size)]
    assert positions == list(range(len(positions)))


def test_a_draft_model_that_misses_is_seldom_asked():
    sizes = {"block_count": 200, "max_context": 800}
    drafter = draft_model(lambda context: next_token(context) ^ 1, 0.3, **sizes)
    engine = make(drafter, CPU, **sizes)
    finish(engine, job([1], max_tokens=600))
    assert 20 < len(drafter.runner.steps) < 100
