"""Ingresses and the ledger together."""

from datetime import UTC, date, datetime, timedelta

import pytest
from prometheus_client import CollectorRegistry, Counter
from prometheus_client.parser import text_string_to_metric_families

from serve_app.accounts import Accounts
from serve_app.accounts.exposition import exposition
from serve_app.accounts.ledger import Ledger
from serve_app.accounts.rates import RateLimitError
from serve_app.accounts.usage import UsageStore
from serve_app.errors import UnavailableError
from serve_app.key_file import Key
from serve_app.types import RequestRecord
from tests.support.loops import on_a_loop


class Manager:
    def __init__(self, path):
        self.path, self.loses_replies = path, False
        self.restart()

    def restart(self):
        self.ledger = Ledger(UsageStore(str(self.path)))
        self.usage = self.ledger.usage

    async def exchange(self, statement):
        reply = await self.ledger.exchange(statement)
        if self.loses_replies:
            raise UnavailableError("It has died.")
        return reply


@pytest.fixture
def manager(tmp_path):
    return Manager(tmp_path / "state" / "usage")


def record(key="k", model="m", name=""):
    return RequestRecord("", key, model, 10, 3, 4, key_name=name, sent_at=1)


async def totals(accounts, since=date.min, until=date.max):
    return [tuple(row.values()) for row in await accounts.usage(since, until)]


@on_a_loop
async def test_usage_adds_up_over_ingresses_and_restarts(manager):
    one, two = Accounts(manager), Accounts(manager)
    one.count(record(name="old"))
    await one.flush()
    manager.restart()
    for ended in record(name="a'b"), record(model="n", name="a'b"), RequestRecord("refused"):
        two.count(ended)
    expected = [("k", "a'b", "m", 2, 20, 8, 6), ("k", "a'b", "n", 1, 10, 4, 3)]
    assert await totals(two) == expected
    today, days = datetime.now(UTC).date(), timedelta(days=2)
    assert await totals(one, today - days, today) == expected
    assert await totals(one, since=today + days) == await totals(one, until=today - days) == []


@on_a_loop
async def test_usage_counts_once_though_its_reply_was_lost(manager):
    accounts = Accounts(manager)
    manager.loses_replies = True
    for _ in range(3):
        accounts.count(record())
        await accounts.flush()
        manager.restart()
    manager.loses_replies = False
    assert await totals(accounts) == [("k", "", "m", 3, 30, 12, 9)]


@on_a_loop
async def test_usage_waits_out_a_damaged_file_which_is_named_and_left_alone(manager, caplog):
    manager.path.parent.mkdir()
    manager.path.write_text("not a database" * 99)
    accounts = Accounts(manager)
    for _ in range(2):
        accounts.count(record())
        with pytest.raises(UnavailableError, match="state/usage: file is not a database"):
            await totals(accounts)
    assert manager.path.read_text() == "not a database" * 99 and len(caplog.records) == 1
    manager.path.unlink()
    assert await totals(accounts) == [("k", "", "m", 2, 20, 8, 6)]


@on_a_loop
async def test_an_ingress_hears_what_the_others_spend_and_not_its_own(manager):
    one, two, key = Accounts(manager), Accounts(manager), Key(b"a", rpm=3)
    await two.metrics()
    for _ in range(2):
        one.rates.admit(key)
    for accounts in one, two, one, two:
        await accounts.metrics()
    for accounts in one, two:
        accounts.rates.admit(key)
        with pytest.raises(RateLimitError):
            accounts.rates.admit(key)


@on_a_loop
async def test_any_ingress_has_the_metrics_of_all_and_hides_other_keys_models(manager):
    def ingress(model, count):
        registry = CollectorRegistry()
        Counter("asked", "", ["model"], registry=registry).labels(model).inc(count)
        return Accounts(manager, lambda: list(registry.collect()))

    async def scrape(allowed):
        text = exposition(await one.metrics(), {}, allowed).decode()
        samples = [it for family in text_string_to_metric_families(text) for it in family.samples]
        assert len({sample.labels["replica"] for sample in samples}) == len(samples)
        return {(sample.name, sample.labels["model"], sample.value) for sample in samples}

    odd = 'a"}\n\\'
    one, two = ingress("m", 1), ingress(odd, 2)
    for _ in range(2):
        for accounts in one, two, one, two:
            await accounts.metrics()
        assert await scrape(None) == {("asked_total", "m", 1), ("asked_total", odd, 2)}
        assert await scrape({"m"}) == {("asked_total", "m", 1)}
        manager.restart()
