"""Which requests an open circuit holds back."""

import pytest
from hypothesis import given, strategies as st

from seawall_machines.failures.errors import error_for
from seawall_machines.health.blame import request_of
from seawall_machines.health.health import Health
from seawall_machines.ticket import Demand, Payload, Ticket

SUBTYPES = {"quota_exhausted": 2, "invalid_auth": 5, "server_error": 5, "forbidden": 20}


def send(health, payload, subtype, now):
    """Send it when the circuit allows, and give the time."""
    now += health.wait(payload, now)
    health.begin(ticket := Ticket(Demand(0, now, 60), payload), now)
    if subtype is None:
        health.answered(ticket, now)
        health.circuit.succeed(ticket.mark)
    elif health.blame.failed(
        request_of(payload), (e := error_for(subtype, "")).failure.effect, now
    ):
        health.failed(ticket, e, e.failure.effect, now)
    else:
        health.circuit.abandon(ticket.mark, now)
    return now


@pytest.mark.parametrize("subtype", SUBTYPES)
def test_enough_different_requests_hold_back_a_new_one(subtype):
    health, waits = Health(), []
    for _ in range(SUBTYPES[subtype]):
        send(health, Payload(), subtype, 0)
        waits.append(health.wait(Payload(), 0))
    assert not any(waits[:-1]) and waits[-1] > 0


@given(st.lists(st.sampled_from([None, *SUBTYPES])))
def test_one_request_never_holds_back_another(outcomes):
    health, poison, now = Health(), Payload(), 0.0
    for subtype in outcomes:
        now = send(health, poison if subtype else Payload(), subtype, now)
        assert health.wait(Payload(), now) == 0


def test_a_request_that_fails_while_others_are_answered_opens_nothing():
    health, poison = Health(), Payload()
    send(health, poison, "server_error", 0)
    send(health, Payload(), None, 0)
    for _ in range(50):
        send(health, poison, "server_error", 0)
    assert health.is_closed and health.always_fails(poison)
