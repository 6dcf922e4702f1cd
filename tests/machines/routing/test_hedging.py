"""Whether a silent attempt is hedged, and whether the hedge may go to the same endpoint."""

from math import exp, inf
from statistics import NormalDist

import pytest

from seawall_machines.failures.errors import TimeoutError
from seawall_machines.outcome import Ending
from seawall_machines.routing.hedging import advise
from tests.machines.support import Endpoint, request


def advice(silence, answers=100, is_late=False, answered=None, is_in_debt=False):
    """For a call where answers take a second. A "later" one has just had its own."""
    endpoint = Endpoint()
    began = endpoint.warm(answers)
    now = began + silence
    ticket = endpoint.start(now=began)
    if answered == "later":
        endpoint.answer(endpoint.start(now=now - 1), now)
    if is_in_debt:
        endpoint.hedged(ticket, 1e6, now)
    return advise(endpoint, ticket, silence, is_late, now)


@pytest.mark.parametrize(("silence", "is_hedged"), [(1, False), (2.5, False), (10, True)])
def test_only_a_silence_far_beyond_the_usual_is_hedged(silence, is_hedged):
    assert advice(silence).is_hedged is is_hedged


def test_the_fewer_answers_there_are_to_go_by_the_longer_it_waits():
    assert [advice(10, answers).is_hedged for answers in (1, 100)] == [False, True]
    assert [advice(500, answers).is_hedged for answers in (0, 1)] == [False, True]


def test_a_call_that_is_late_is_hedged_with_no_answer_to_go_by_but_only_elsewhere():
    given = advice(10, answers=0, is_late=True)
    assert (given.is_hedged, given.down_since) == (True, None)


@pytest.mark.parametrize(
    ("silence", "is_late", "is_hedged"), [(10, False, False), (1, True, False), (10, True, True)]
)
def test_with_the_budget_spent_only_a_late_call_that_hangs_is_hedged(silence, is_late, is_hedged):
    assert advice(silence, is_late=is_late, is_in_debt=True).is_hedged is is_hedged


@pytest.mark.parametrize(
    ("answered", "down_since"),
    [("later", inf), (None, 100)],
    ids=["the call was lost", "the server has gone silent"],
)
def test_what_others_have_met_says_whether_the_same_endpoint_may_take_it(answered, down_since):
    given = advice(20, answered=answered)
    assert (given.is_hedged, given.down_since) == (True, down_since)


def test_looking_again_when_advised_soon_finds_a_hang():
    silence, looks = 0.5, 0
    while not (given := advice(silence)).is_hedged:
        silence, looks = silence + given.look_in, looks + 1
        assert looks < 10
    assert not advice(0.95 * silence).is_hedged


@pytest.mark.parametrize(("most", "wait"), [(0, 600), (16_000, 600), (64_000, 1800)])
def test_with_no_answer_to_go_by_it_waits_as_long_as_the_sdks_allow(most, wait):
    endpoint = Endpoint()
    ticket = endpoint.start(most=most, timeout=inf)
    early, due = (advise(endpoint, ticket, at, False, at) for at in (wait - 1, wait))
    assert (early.is_hedged, due.is_hedged, due.down_since) == (False, True, None)


def test_that_wait_starts_again_when_another_call_is_answered():
    endpoint = Endpoint()
    ticket = endpoint.start(timeout=inf)
    endpoint.answer(endpoint.start(request(kind="other"), now=499), 500)
    assert [advise(endpoint, ticket, at, False, at).is_hedged for at in (1099, 1100)] == [0, 1]


def uneven(deviation):
    """An endpoint whose answers take a log-normal time, of which half take under 2 s."""
    endpoint = Endpoint(without=["learned_concurrency"])
    for number in range(200):
        seconds = 2 * exp(deviation * NormalDist().inv_cdf((number * 37 % 200 + 0.5) / 200))
        endpoint.answer(endpoint.start(now=-seconds), 0)
    return endpoint


def is_hedged_past_the_longest_wait(endpoint):
    ticket = endpoint.start(timeout=inf)
    silence = 1.2 * endpoint.latency.longest_wait(ticket)
    return advise(endpoint, ticket, silence, False, silence).is_hedged


def test_where_long_answers_hold_much_of_the_work_it_waits_longer():
    assert [is_hedged_past_the_longest_wait(uneven(each)) for each in (0.5, 1.5)] == [True, False]


def test_it_does_not_once_a_hedge_has_shown_that_calls_hang():
    endpoint = uneven(1.5)
    endpoint.hedged(hung := endpoint.start(now=-402), 400, -2)
    endpoint.end(hung, Ending.OUTRUN, TimeoutError(""), outrun_in=2)
    assert is_hedged_past_the_longest_wait(endpoint)


def test_an_ordinary_silence_is_hedged_only_when_a_later_hedge_might_not_finish():
    endpoint = uneven(1.5)
    ticket = endpoint.start(timeout=300)
    assert [advise(endpoint, ticket, at, True, at).is_hedged for at in (150, 225)] == [False, True]
