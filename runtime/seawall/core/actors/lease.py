"""The caller's end of a ticket."""

from collections.abc import Callable
from math import inf

import anyio

from seawall_machines.failures.errors import AgentError
from seawall_machines.money.meter import Meter
from seawall_machines.outcome import Ending
from seawall_machines.records import Usage
from seawall_machines.routing.plan import Plan
from seawall_machines.routing.progress import WAITING

from ...providers.client import Prepared
from .endpoint import Applicant
from .timers import Timer


class Lease(Applicant):
    """Made before it is asked for, so that its caller can give it up on every way out."""

    timer: Timer | None = None
    interruption: tuple[Ending, AgentError] | None = None
    is_with_tenant = False  # it waits for its tenant's limits, and may not be routed yet
    leave_tenant: Callable[[], None] | None = None  # settles with those limits
    billed: Usage | None = None  # what its tenant is charged
    is_errand = False  # it passes its tenant's limits, and needs no endpoint's
    meters: tuple[Meter, ...] = ()  # by which an errand counts against a budget
    key_version = 0
    is_accepted = False  # its response began with a status of success
    provider_request_id: str | None = None
    hedge_after = inf  # the silence at which it is hedged by its class, or by its deadline
    look_after = inf  # and at which to ask the latency model
    outrun_in = inf  # how long the attempt took that answered in its place
    is_in_outage = False  # the circuit has opened since it was sent
    prepared: Prepared | None = None  # its request, unless it is an operation's
    stop_reading: Callable[[], None] | None = None  # for a stream that is read with no scope
    silent_since: float  # when it was sent, or when the present read began

    def __init__(
        self, plan: Plan, review: Callable[["Lease"], None], scope: anyio.CancelScope
    ) -> None:
        self.demand, self.payload, self.running = plan.demand, plan.payload, plan.running
        self.state = WAITING
        self.plan = plan
        self.review = review  # has its call look at the timers again
        self.scope = scope  # around whatever its task is waiting for

    @property
    def is_seeking(self) -> bool:
        return self.state is WAITING and not self.interruption

    def interrupt(self, ending: Ending, error: AgentError) -> None:
        """End the wait or the attempt from outside the caller's task. The first reason stands."""
        if self.interruption is None:
            self.interruption = (ending, error)
            (self.stop_reading or self.scope.cancel)()
