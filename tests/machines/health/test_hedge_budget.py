import pytest

from seawall_machines.health.hedge_budget import HedgeBudget
from seawall_machines.latency import Latency
from seawall_machines.outcome import Ending, Outcome
from tests.machines.support import USUAL, claim, granted


def warmed():
    budget, latency = HedgeBudget(), Latency()
    latency.answered(2, USUAL.work, 1, 0, 0)
    budget.observe(Outcome(granted(claim()), Ending.ANSWERED, 2, USUAL))
    return budget, latency


@pytest.mark.parametrize(("is_rescue", "expected"), [(False, range(15, 25)), (True, [1000])])
def test_hedges_that_lose_are_held_to_a_share_and_those_that_rescue_are_not(is_rescue, expected):
    (budget, latency), hedges = warmed(), 0
    for _ in range(1000):
        ticket = granted(claim())
        if is_hedged := budget.can_pay:
            hedges += 1
            budget.reserve(ticket, 4, latency)
        if is_hedged and is_rescue:
            budget.observe(Outcome(ticket, Ending.OUTRUN, outrun_in=2))
        else:
            budget.observe(Outcome(ticket, Ending.ANSWERED, 2, USUAL))
    assert hedges in expected


def test_a_hedged_attempt_that_is_cut_off_is_charged_for_all_of_its_time():
    def answers_to_repay(seconds):
        (budget, latency), ticket, answers = warmed(), granted(claim()), 0
        budget.reserve(ticket, 4, latency)
        budget.observe(Outcome(ticket, Ending.EXPIRED, seconds))
        while not budget.can_pay:
            budget.observe(Outcome(granted(claim()), Ending.ANSWERED, 2, USUAL))
            answers += 1
        return answers

    assert answers_to_repay(40) == pytest.approx(10 * answers_to_repay(4), rel=0.05)
