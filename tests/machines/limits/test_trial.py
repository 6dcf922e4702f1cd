"""When calls stop being held back, and when they are held again."""

import pytest

from seawall_machines.limits.overload import CALM
from seawall_machines.limits.trial import Finding, Trial


def begun(held=1):
    """A trial at time 0 and call 0, where holding got that many calls a second through."""
    trial = Trial()
    trial.held(10 * held, 10)
    assert trial.doubt(0, 0)
    return trial


def play(trial, fates, first=1, now=0):
    """The findings for calls that are accepted (.), get a 429 (x) or fail otherwise (!)."""
    findings = []
    for number, fate in enumerate(fates, first):
        trial.sent(True, now)
        if fate == "x":
            findings.append(trial.judge(number, True, now))
        elif fate == "!":
            trial.disregard(number)
    return findings


def doubts_until_a_trial(trial):
    return next(count for count in range(1, 1000) if trial.doubt(0, 0))


@pytest.mark.parametrize(("fates", "goes_on"), [("x.x.", True), (".xxx", False), ("!x.x", False)])
def test_it_fails_if_most_of_its_first_calls_do(fates, goes_on):
    assert play(begun(), fates)[-1] is (Finding.NOISE if goes_on else Finding.LIMIT)


def test_each_trial_that_fails_makes_the_next_need_more_doubts():
    trial, needed = begun(), []
    for _ in range(4):
        play(trial, "xxx")
        needed.append(doubts_until_a_trial(trial))
    assert needed == [4, 16, 32, 32]


def test_the_next_is_due_at_once_if_holding_gets_much_less_through():
    trial = begun(held=10)
    play(trial, "xxx")
    trial.held(10, 30)
    assert doubts_until_a_trial(trial) == 1


@pytest.mark.parametrize(("numbers", "needed"), [((7, 9, 8), 4), ((1, 5, 9), 1), ((9, 10), 1)])
def test_calls_that_were_rejected_together_count_as_a_failed_trial(numbers, needed):
    trial = Trial()
    trial.held(10, 10)
    for number in numbers:
        trial.rejected(number, 10, number == numbers[0])
    assert doubts_until_a_trial(trial) == needed


@pytest.mark.parametrize(("held", "finding"), [(1, Finding.LIMIT_TOO), (9, Finding.LIMIT)])
def test_it_outlasts_a_limit_only_if_it_gets_more_through_than_holding_did(held, finding):
    trial = begun(held)
    play(trial, "........x." * 10)
    findings = play(trial, "x" * 8, 101, now=10)
    assert next(each for each in findings if each is not Finding.NOISE) is finding


def test_it_ends_when_nothing_gets_through():
    trial = begun()
    play(trial, "........x." * 10)
    assert play(trial, "x" * 15, 101, now=10)[-1] is Finding.LIMIT
    assert doubts_until_a_trial(trial) == 1  # It had lasted long enough to be worth another.


def test_it_ends_when_the_noise_has():
    trial = begun()
    assert play(trial, ".....x", now=CALM + 1) == [Finding.LIMIT]
