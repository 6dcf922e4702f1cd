"""The checks hold on the gateway as it is, and fail on one that is broken on purpose."""

import pytest
from msgspec.structs import replace

from seawall.core.calls import payload
from seawall.providers.apis import usage
from seawall_machines.money import budget
from seawall_machines.money.budget import BudgetState
from seawall_machines.money.meter import Meter
from tests.simulation.money.run import report, simulate


def test_one_seed():
    assert not report(100)


@pytest.mark.parametrize("first", range(0, 100, 25))
@pytest.mark.slow
def test_seeds(first):
    faults = list(filter(None, map(report, range(first, first + 25))))
    assert not faults, "\n".join(faults)


def charge_what_arrived(estimated, self, seen, habits, *rest):
    return replace(self.counted(seen, habits, 1, 1), estimated=True)


def see_no_file(extent_of, *arguments):
    return replace(extent_of(*arguments), is_open=False)


def forfeit_nothing(ask, *arguments):
    return replace(ask(*arguments), forfeit=0.0)


def mark_nothing(estimated, *arguments):
    return replace(estimated(*arguments), estimated=False)


BREAKAGES = {
    "charge only what arrived": (Meter, "estimated", charge_what_arrived, "books"),
    "count one pass": (usage, "_passes", lambda *_: (), "books"),
    "ignore a stated cost": (usage, "_stated_cost", lambda *_: None, "books"),
    "restore nothing": (budget, "to_restore", lambda *_: 0.0, "books"),
    "forfeit nothing": (BudgetState, "ask", forfeit_nothing, "books"),
    "reserve for no file": (payload, "extent_of", see_no_file, "bound"),
    "count no overdraft": (BudgetState, "_judge_without_store", lambda *_: budget.GO, "bound"),
    "mark no estimate": (Meter, "estimated", mark_nothing, "exactness"),
}


@pytest.mark.parametrize("name", BREAKAGES)
@pytest.mark.slow
@pytest.mark.timeout(600)  # some are caught by only one seed in a hundred
def test_a_breakage_is_caught(name, monkeypatch):
    owner, method, broken, check = BREAKAGES[name]
    whole = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: broken(whole, *arguments))
    assert any(check in dict(simulate(seed)[1]) for seed in range(300))
