import pytest

from serve_app.accounts.rates import RateLimitError, Rates
from serve_app.key_file import Key


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def wait_s(rates, key):
    """0 if a request is admitted."""
    try:
        rates.admit(key)
    except RateLimitError as error:
        return error.retry_after_s
    return 0


def test_a_key_has_a_minutes_requests_at_once_and_then_its_rate():
    clock, key = Clock(), Key(b"a", rpm=3)
    rates = Rates(clock)
    assert [wait_s(rates, key) for _ in range(5)] == [0, 0, 0, 20, 20]
    assert wait_s(rates, Key(b"b", rpm=3)) == 0
    clock.now = 19.5
    assert wait_s(rates, key) == 1
    clock.now = 20
    assert [wait_s(rates, key) for _ in range(2)] == [0, 20]
    clock.now = 3600
    assert [wait_s(rates, key) for _ in range(4)] == [0, 0, 0, 20]


def test_tokens_past_the_limit_are_owed_and_a_refusal_costs_no_request():
    clock, key = Clock(), Key(b"a", rpm=10, tpm=600)
    rates = Rates(clock)
    rates.admit(key)
    rates.charge_tokens(key, 899)
    with pytest.raises(RateLimitError, match="600 tokens a minute; try again in 30 s"):
        rates.admit(key)
    assert rates.headers(key) == {
        "x-ratelimit-limit-requests": "10",
        "x-ratelimit-remaining-requests": "9",
        "x-ratelimit-reset-requests": "6s",
        "x-ratelimit-limit-tokens": "600",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "90s",
    }
    clock.now = 30
    assert wait_s(rates, key) == 0


def test_a_changed_limit_holds_at_once_and_forgets_nothing():
    rates = Rates(Clock())
    assert [wait_s(rates, Key(b"a", rpm=rpm)) for rpm in (1, 1, 2, 2, None)] == [0, 60, 0, 30, 0]


@pytest.mark.parametrize("ingresses", [1, 2, 5])
def test_a_key_that_floods_every_ingress_stays_within_the_stated_error(ingresses):
    clock, key, minutes = Clock(), Key(b"a", rpm=120), 10
    everywhere = [Rates(clock) for _ in range(ingresses)]
    on_their_way, admitted = [], 0
    for second in range(60 * minutes):
        clock.now = second
        for source, spent in on_their_way:
            for rates in everywhere:
                if rates is not source:
                    rates.add_spent_elsewhere(spent)
        on_their_way = [(rates, rates.take_spent()) for rates in everywhere]
        for rates in everywhere:
            while not wait_s(rates, key):
                admitted += 1
    assert 120 * minutes <= admitted <= 120 * (minutes + ingresses)
