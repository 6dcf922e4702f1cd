"""Which requests an open circuit holds back."""

import pytest
from hypothesis import given, strategies as st

from tests.machines.support import Endpoint, request

SUBTYPES = {"quota_exhausted": 2, "invalid_auth": 5, "server_error": 5, "forbidden": 20}


def wait(endpoint, payload, now):
    return endpoint.view(payload, now).circuit_wait


def send(endpoint, payload, subtype, now=0, **known):
    """Send it when the circuit allows, and give the time."""
    now += wait(endpoint, payload, now)
    ticket = endpoint.start(payload, now)
    endpoint.fail(ticket, subtype, now, **known) if subtype else endpoint.answer(ticket, now)
    return now


@pytest.mark.parametrize("subtype", SUBTYPES)
def test_enough_different_requests_hold_back_a_new_one_of_their_tenant(subtype):
    endpoint, waits = Endpoint(), []
    for _ in range(SUBTYPES[subtype]):
        send(endpoint, request("a"), subtype)
        waits.append(wait(endpoint, request("a"), 0))
    assert not any(waits[:-1]) and waits[-1] > 0 == wait(endpoint, request("b"), 0)


def test_a_second_tenants_failures_widen_it_to_everyone_and_an_answer_closes_it():
    endpoint = Endpoint()
    for tenant in "aaaaabbbbb":
        send(endpoint, request(tenant), "server_error")
    assert wait(endpoint, request("c"), 0) > 0
    now = send(endpoint, request("c"), None)
    assert endpoint.health.open_for is None and wait(endpoint, request("a"), now) == 0


@given(st.lists(st.sampled_from([None, *SUBTYPES])))
def test_one_request_never_holds_back_another(outcomes):
    endpoint, poison, now = Endpoint(), request(), 0.0
    for subtype in outcomes:
        now = send(endpoint, poison if subtype else request(), subtype, now)
        assert wait(endpoint, request(), now) == 0


def test_a_request_that_fails_while_others_are_answered_opens_nothing():
    endpoint, poison = Endpoint(), request()
    send(endpoint, poison, "server_error")
    send(endpoint, request(), None)
    for _ in range(50):
        send(endpoint, poison, "server_error")
    assert endpoint.health.open_for is None and not endpoint.changes


@pytest.mark.parametrize("known", ["has_own_key", "is_ours"])
def test_failures_of_some_other_key_open_nothing(known):
    endpoint = Endpoint()
    for _ in range(50):
        send(endpoint, request(), "invalid_auth", **{known: True})
    assert endpoint.health.open_for is None and not endpoint.changes


@pytest.mark.parametrize("is_last_resort", [False, True])
def test_a_degraded_endpoint_stays_in_use_only_for_calls_with_nowhere_else(is_last_resort):
    endpoint = Endpoint()
    for subtype in ["server_error", None] * 20 + ["server_error"] * 6:
        send(endpoint, request(), subtype, is_last_resort=is_last_resort)
    assert (endpoint.health.open_for is None) is is_last_resort


def recovered(answers=50, lasting=8, **options):
    """An endpoint that was down for that long, and has since answered every call."""
    endpoint = Endpoint(**options)
    for _ in range(5):
        send(endpoint, request("a"), "server_error")
    for _ in range(1 + answers):
        send(endpoint, request("a"), None, lasting)
    return endpoint


def failures_to_shut(endpoint, now):
    failures = 0
    while not wait(endpoint, request("a"), now):
        send(endpoint, request("a"), "server_error", now, is_last_resort=False)
        failures += 1
    return failures


@pytest.mark.parametrize(
    ("answers", "now", "failures"), [(50, 20, 2), (15, 20, 3), (0, 20, 5), (50, 1000, 5)]
)
def test_a_relapse_takes_fewer_failures_the_better_the_endpoint_was_between(answers, now, failures):
    assert failures_to_shut(recovered(answers), now) == failures


def test_a_failure_among_answers_shows_that_the_next_may_be_luck_too():
    endpoint = recovered()
    for subtype in ("server_error", None):
        send(endpoint, request("a"), subtype, 10)
    assert failures_to_shut(endpoint, 20) == 5


@pytest.mark.parametrize(("lasting", "first_probe"), [(1, 1), (6, 3), (200, 4)])
def test_the_last_outage_says_when_to_probe_but_a_recovery_is_still_found_soon(
    lasting, first_probe
):
    endpoint = recovered(lasting=lasting)
    failures_to_shut(endpoint, 250)
    assert endpoint.health.circuit.wait(250) == first_probe


def test_in_a_relapse_neither_one_request_nor_one_tenant_holds_back_another():
    endpoint, poison, now = recovered(), request("a"), 20
    for _ in range(10):
        now = send(endpoint, poison, "server_error", now)
        assert wait(endpoint, request("a"), now) == 0
    endpoint, now = recovered(), 20
    for _ in range(10):
        now = send(endpoint, request("bad"), "server_error", now)
        assert wait(endpoint, request("a"), now) == 0
