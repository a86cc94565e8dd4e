from serve_app.engine import past_answers
from serve_app.engine.ngrams import NgramDrafter
from serve_app.engine.past_answers import PastAnswers
from serve_app.engine.sequence import Sequence
from serve_app.types import Job, SamplingParams


def guessed(past, tokens):
    return [guess.token for guess in past.guesses(tokens, 3, is_greedy=True)]


def test_the_commonest_follower_of_the_longest_match_within_one_answer():
    past = PastAnswers()
    for answer in [[1, 2, 3, 4]] * 3 + [[1, 2, 9]] + [[7, 2, 8]] * 5:
        past.add(answer)
    assert guessed(past, [0, 1, 2]) == [3, 4]
    assert guessed(past, [5, 2]) == [8]
    assert guessed(past, [6]) == []


def test_the_oldest_answers_are_dropped(monkeypatch):
    monkeypatch.setattr(past_answers, "_KEPT_TOKENS", 12)
    past = PastAnswers()
    for answer in ([1, 2], [3, 4], [5, 6], [7, 8], [9, 10]):
        past.add(answer)
    assert (guessed(past, [1]), guessed(past, [7])) == ([], [8])


def test_an_answer_is_recalled_only_for_its_own_tenant_and_adapter():
    def sequence(answer, **owner):
        return Sequence(Job([0], SamplingParams(), generated=answer, **owner), 99)

    def draft(**owner):
        new = sequence([1], **owner)
        count = len(drafter.acceptance_rates(new))
        return drafter.propose({new: count})[new]

    drafter = NgramDrafter(recalls=True)
    for _ in range(4):
        drafter.forget(sequence([1, 2, 3], tenant="a"))
    assert draft(tenant="a") == [2, 3]
    assert draft(tenant="b") == draft(tenant="a", adapter="x") == []
