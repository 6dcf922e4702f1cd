"""How a store answers the members of a fleet."""

import pytest

from seawall_machines.limits.ledger import exchange
from seawall_machines.limits.reports import Ask, News, Report

START = 1_800_000_000.0


def ask(**given):
    limits = {"max_concurrency": None, "requests_per_minute": None, "token_limits": (None,) * 3}
    state = {"group": None, "is_member": False, "open": 0, "corrections": []}
    return Ask(**limits | state | {"count": 0, "priority": 0, "tokens": (1, 1, 1)} | given)


class Store:
    def __init__(self, **limits):
        self.limits, self.entries, self.writes = limits, {}, 0

    def run(self, member, at, report):
        [answer], changed = exchange(self.entries, member, [report], START + at)
        entries = (self.entries | changed).items()
        self.entries = {name: it for name, it in entries if it.expires > START + at}
        self.writes += len(changed)
        return answer

    def permits(self, member, at, **given):
        return self.run(member, at, Report("k", ask=ask(**self.limits, **given))).grant.permits


def test_an_idle_member_keeps_its_slots_with_a_write_a_second():
    store = Store(max_concurrency=2)
    store.permits("a", 0, open=2)
    for eighth in range(1, 801):
        store.permits("a", eighth / 8, open=2, is_member=True)
    assert 100 < store.writes < 110
    assert [store.permits("b", at, count=1) for at in (100, 110, 110.5)] == [0, 0, 1]


def test_a_member_that_goes_on_asking_keeps_its_turn_and_one_that_stops_loses_it():
    store = Store(max_concurrency=1)
    store.permits("a", 0, open=1)
    for step in range(1, 46):
        store.permits("b", step / 50, count=1)
    assert [store.permits("a", at, count=1) for at in (0.95, 1.5)] == [0, 1]


@pytest.mark.parametrize("is_emptied", [True, False])
def test_nothing_is_granted_during_the_roll_call_after_a_loss_or_an_absence(is_emptied):
    store = Store(max_concurrency=4)
    store.permits("a", -1 if is_emptied else -5)
    if is_emptied:
        store.entries.clear()
    assert [store.permits("a", at, count=1, is_member=True) for at in (0, 0.9, 1)] == [0, 0, 1]


def test_a_clock_that_is_set_back_holds_nobody_until_it_catches_up():
    store = Store(max_concurrency=1, requests_per_minute=1)
    assert store.permits("a", 0, count=1) == 1
    store.permits("b", 0, is_member=True)
    assert store.permits("c", -3600, count=1) == 1


def test_news_for_all_outranks_a_tenants_and_a_wait_of_zero_withdraws_it():
    store = Store()
    told = [("all", 5), ("tenant's", 50, None, "north"), ("shorter", 1), ("longer", 9), ("end", 0)]
    standing = [
        store.run("a", 0, Report("k", pause=News(id, wait, "quota", 429, *holds))).pause
        for id, wait, *holds in told
    ]
    assert [news and news.id for news in standing] == ["all", "all", "all", "longer", None]
