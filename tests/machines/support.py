"""Calls and endpoints for the machines' tests. The time is whatever a test says that it is."""

from random import Random

import pytest

from seawall_machines.admission.endpoint import EndpointState
from seawall_machines.admission.settlement import outcome_of
from seawall_machines.config import EndpointConfig
from seawall_machines.failures.errors import error_for
from seawall_machines.outcome import Ending, Outcome
from seawall_machines.prompts.counting import counts
from seawall_machines.records import Usage
from seawall_machines.ticket import Claim, Cost, Demand, Outline, Payload, Prefix, Ticket
from seawall_machines.tuning import Tuning

seeded = pytest.mark.parametrize("seed", range(10))
USUAL = Usage(50, 50)


def request(tenant="", kind=None, is_stream=False):
    """One that is like no other. Sending it twice is a repeat."""
    payload = Payload()
    payload.tenant, payload.kind, payload.is_stream = tenant, kind, is_stream
    return payload


def prompt(*pieces, tokens=1000, history=0):
    """A request of these pieces, of which the first `history` end with the model's turn."""
    payload, ends = request(), range(1, len(pieces) + 1)
    prefixes = tuple(Prefix(hash(pieces[:end]), end * tokens, end) for end in ends)
    payload.outline = Outline(prefixes, history=hash(pieces[:history]) if history else None)
    return payload


def call(payload=None, *, size=0, most=0, priority=0, began=0, timeout=600, weight=1.0):
    """A ticket with a prompt of `size` tokens, which is allowed to write `most`."""
    payload = payload or request()
    demand = Demand(priority, began, timeout, size, most, payload.tenant or None, weight)
    return Ticket(demand, payload)


# One limiter by itself.


def claim(size=0, *, output=0, most=0, priority=0, tenant="", **context):
    """A call that is expected to write `output` tokens."""
    ticket = call(request(tenant), size=size, most=most, priority=priority)
    counted = counts(size, 0, output, most)
    return Claim(Cost(1, size, output), ticket.demand, ticket.payload, counts=counted, **context)


def granted(wanted, now=0):
    ticket = Ticket(wanted.demand, wanted.payload)
    ticket.claim, ticket.receipts, ticket.sent_at = wanted, {}, now
    return ticket


def take(limiter, wanted, now=0):
    limiter.take(ticket := granted(wanted, now), now)
    return ticket


def send(limiter, wanted, now):
    """Wait for the limiter, take from it, and give the time and the ticket."""
    while (wait := limiter.wait(wanted, now)) > 1e-6:
        now += wait
    return now, take(limiter, wanted, now)


def settle(limiter, ticket, cost=None, now=0):
    limiter.observe(Outcome(ticket, Ending.ANSWERED, used=cost), now)


def used(size):
    return Cost(requests=1, input_tokens=size)


def sizes(seed, count, largest):
    rng = Random(seed)
    return [rng.randint(1, largest) for _ in range(count)]


# A whole endpoint.


class Endpoint(EndpointState):
    """It has no slow start or window, so that a test's calls may all go at one instant."""

    def __init__(self, group=None, without=(), **limits):
        tuning = Tuning(**dict.fromkeys(("slow_start", "backlog_window", *without), False))
        super().__init__("a", EndpointConfig(base_url="http://a", **limits), tuning, 0)
        self.join(group, 0)

    def offer(self, *tickets, now=0):
        """Queue these, and give the calls that a dispatch then grants."""
        before = len(self.granted)
        for ticket in tickets:
            self.enqueue(ticket, now)
        self.group.dispatch(now)
        return self.granted[before:]

    def start(self, payload=None, now=0, **demand):
        ticket = call(payload, began=now, **demand)
        assert ticket in self.offer(ticket, now=now)
        return ticket

    def end(self, ticket, ending, error=None, now=0, usage=None, is_billed=False, **known):
        seconds, usage = now - ticket.sent_at, usage or Usage()
        outcome = outcome_of(self, ticket, ending, error, usage, is_billed, seconds, now, **known)
        self.settle(outcome, now)
        return outcome

    def answer(self, ticket, now=0, usage=USUAL):
        return self.end(ticket, Ending.ANSWERED, None, now, usage, is_billed=True)

    def fail(self, ticket, subtype, now=0, hint=None, limit=None, **known):
        error = error_for(subtype, "", retry_after=hint, metadata={"limit": limit})
        return self.end(ticket, Ending.FAILED, error, now, **known)

    def warm(self, count, seconds=1):
        """Answer that many calls in turn, and give the time."""
        for number in range(count):
            self.answer(self.start(now=number * seconds), (number + 1) * seconds)
        return count * seconds

    def view(self, payload=None, now=0, **demand):
        ticket = call(payload, began=now, **demand)
        return self.outlook(ticket.demand, ticket.payload, now)
