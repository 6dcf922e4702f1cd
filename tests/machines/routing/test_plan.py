"""A call's plan, against endpoints that are nothing but an outlook."""

from math import inf
from random import Random

import pytest
from hypothesis import given, strategies as st

import seawall
from seawall_machines.admission.outlook import Outlook
from seawall_machines.config import BACKGROUND, FOREGROUND, Config, EndpointConfig
from seawall_machines.failures.errors import Fault, error_for
from seawall_machines.outcome import Ending, Outcome
from seawall_machines.routing.plan import Plan
from seawall_machines.routing.routes import Routes
from seawall_machines.ticket import Demand, Payload, Ticket
from seawall_machines.tuning import Tuning

DOWN = error_for("model_unavailable", "private-words", status=503)


class Fixed:
    """An endpoint named for its model and a number."""

    def __init__(self, name, outlook):
        self.name, self.view = name, outlook
        self.config = EndpointConfig(base_url="http://x", model=name[0])

    def outlook(self, demand, payload, now):
        return self.view


def plan_for(policy=FOREGROUND, home=None, **outlooks):
    config = Config(fallback=seawall.FallbackConfig(fallbacks={"a": ["b"]}))
    routes = Routes(config, [Fixed(name, outlook) for name, outlook in outlooks.items()], Tuning())
    demand = Demand(policy.priority, 0.0, policy.timeout)
    plan = Plan(routes, "a", policy, demand, None, home, Random(0))
    plan.payload = Payload()
    return plan


def fail(plan, endpoint, error, now=0, fault=None):
    ticket = Ticket(plan.demand, plan.payload)
    outcome = Outcome(ticket, Ending.FAILED, error=error, fault=fault or error.fault)
    plan.failed(endpoint, outcome, error, now)


def opened(wait, cause=DOWN):
    return Outlook(circuit_wait=wait, circuit_cause=cause, down_since=0.0)


@pytest.mark.parametrize(
    ("own", "policy", "now", "chosen"),
    [
        (Outlook(), FOREGROUND, 0, "a1"),
        (Outlook(backlog=1.5), FOREGROUND, 0, "a1"),
        (Outlook(backlog=2.5), FOREGROUND, 0, "b1"),
        (Outlook(backlog=2500), BACKGROUND, 0, "a1"),
        (Outlook(is_full=True, backlog=1), BACKGROUND, 0, "b1"),
        (Outlook(too_large="more"), FOREGROUND, 0, "b1"),
        (Outlook(pause_wait=30), BACKGROUND, 0, "a1"),
        (Outlook(pause_wait=61), BACKGROUND, 0, "b1"),
        (opened(1), FOREGROUND, 0, "b1"),
        (opened(1), BACKGROUND, 59, "a1"),
        (opened(1), BACKGROUND, 60, "b1"),
        (opened(600, error_for("quota_exhausted", "")), BACKGROUND, 0, "b1"),
    ],
)
def test_a_call_stays_with_its_model_while_that_is_worth_it(own, policy, now, chosen):
    assert plan_for(policy, a1=own, b1=Outlook()).route(now).endpoint.name == chosen


def test_a_longer_queue_is_reviewed_at_no_higher_rate():
    def reviews_a_second(queued):
        outlook = Outlook(queued=queued, backlog=100)
        return queued / plan_for(BACKGROUND, a1=outlook, a2=outlook).route(0).review_at

    assert reviews_a_second(10_000) == pytest.approx(reviews_a_second(100))


def test_a_session_waits_a_little_for_its_own_replica():
    for backlog, chosen in ((1, "a2"), (3, "a1")):
        plan = plan_for(home="a2", a1=Outlook(), a2=Outlook(backlog=backlog))
        assert plan.route(0).endpoint.name == chosen


def test_a_failure_moves_to_a_replica_at_once_or_backs_off():
    for others, chosen in (({"a2": Outlook(load=1)}, "a2"), ({}, "a1")):
        plan = plan_for(a1=Outlook(), **others)
        fail(plan, plan.route(0).endpoint, DOWN)
        route = plan.route(0)
        assert (route.endpoint.name, route.backoff > 0) == (chosen, not others)


@pytest.mark.parametrize("fault", [Fault.KEY, Fault.REQUEST])
@pytest.mark.parametrize(("pause", "backoff"), [(20, 0), (5, 20), (0, 20)])
def test_a_rejected_call_waits_by_itself_unless_a_pause_holds_it_as_long(fault, pause, backoff):
    plan = plan_for(a1=Outlook(pause_wait=pause))
    fail(plan, plan.route(0).endpoint, error_for("rate_limit", "", retry_after=20), fault=fault)
    route = plan.route(0)
    assert (route.backoff, route.is_retry) == (backoff, False)


def test_a_429_on_a_key_that_the_caller_brought_is_not_waited_for():
    plan, error = plan_for(a1=Outlook()), error_for("rate_limit", "")
    fail(plan, plan.route(0).endpoint, error, fault=Fault.TENANT)
    assert isinstance(plan.route(0), seawall.RateLimitError)


def test_a_request_that_alone_is_always_rejected_gives_up_even_with_no_deadline():
    plan, now = plan_for(BACKGROUND, a1=Outlook()), 0.0
    while not isinstance(route := plan.route(now), seawall.AgentError):
        now += route.backoff
        assert now < 3600
        fail(plan, route.endpoint, error_for("rate_limit", ""), now, Fault.REQUEST)
    assert isinstance(route, seawall.RateLimitError)


def test_a_wait_past_the_deadline_is_refused_at_once():
    error = plan_for(a1=opened(700)).route(0)
    assert (type(error), error.retry_after) == (seawall.CircuitOpenError, 700)
    assert "private-words" not in str(error)


waits = st.sampled_from([0, 0, 0.5, 5, 100])
outlooks = st.builds(
    Outlook, pause_wait=waits, backlog=waits, latency=waits, is_full=st.booleans(), load=waits
) | waits.map(opened)
failures = st.sampled_from(["server_error", "timeout", "invalid_auth", "invalid_request"])


@given(st.dictionaries(st.sampled_from(["a2", "b1", "b2"]), outlooks), outlooks, st.data())
def test_a_call_that_always_fails_ends_within_its_retries(others, own, data):
    plan, now, tries = plan_for(a1=own, **others), 0.0, []
    while not isinstance(route := plan.route(now), seawall.AgentError):
        assert now + route.backoff <= plan.demand.deadline
        assert now < route.review_at < inf
        tries.append(route.endpoint.config.model)
        assert tries.count(tries[-1]) <= 4
        now += route.backoff
        fail(plan, route.endpoint, error_for(data.draw(failures), ""), now)
