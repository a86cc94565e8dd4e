from array import array

from hypothesis import given
from hypothesis import strategies as st

from serve_app.engine.ngrams import NgramDrafter, longest_match
from tests.support.drafting import CPU, make
from tests.support.fake_runner import next_token
from tests.support.models import finish, job


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 5))
def test_the_longest_match_is_found_and_of_equals_the_latest(text, most):
    matches = [
        (length, end)
        for end in range(1, len(text))
        for length in range(1, min(most, end) + 1)
        if text[end - length : end] == text[-length:]
    ]
    assert longest_match(array("i", text), most) == max(matches, default=(0, len(text)))


def test_ngrams_back_off_while_they_miss_and_come_back():
    def rule(context):
        return next_token(context) if len(context) < 300 else context[-50]

    engine = make(NgramDrafter(), CPU, rule, block_count=200, max_context=800)
    finish(engine, job([1], max_tokens=700))
    chunks = [chunk for [chunk] in engine.runner.steps]
    missing = [size for start, size in chunks if 100 < start < 300]
    assert sum(map(CPU.of_step, missing)) < 1.03 * 200
    assert sum(start > 400 for start, _ in chunks) < 300 / 8
