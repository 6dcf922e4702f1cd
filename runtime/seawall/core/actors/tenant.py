"""The actor of a tenant with limits or a budget. It lives only while its tenant is active."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Protocol, cast

from seawall_machines.admission.tenant import TenantState, TenantTicket
from seawall_machines.config import Price
from seawall_machines.failures.errors import AgentError
from seawall_machines.limits.declared import MINUTE
from seawall_machines.money.budget import ASK, Contact
from seawall_machines.money.meter import Meter
from seawall_machines.money.prices import is_free
from seawall_machines.outcome import Ending
from seawall_machines.routing.routes import Replica

from .lease import Lease
from .timers import Timer, Timers

_READING = 0.05


class Supervision(Protocol):
    """What a tenant's actor asks of the supervisor."""

    timers: Timers
    wake_fleet: Callable[[], None] | None

    def route_later(self, lease: Lease) -> None: ...
    def interrupt(self, lease: Lease, ending: Ending, error: AgentError) -> None: ...


class Permit(TenantTicket):
    """A lease's place with its tenant. The lease itself is its place with an endpoint."""

    attempt: Lease
    has_passed = False  # on entering, with no other call let through beside it


class TenantActor:
    """Every message is taken on its sender's stack, as none waits."""

    def __init__(
        self,
        state: TenantState,
        supervisor: Supervision,
        ask_store: Callable[[], None],
        end: Callable[[], object],
    ) -> None:
        self.state = state
        self._supervisor = supervisor
        self._timers = supervisor.timers
        self._ask_store, self._end = ask_store, end
        self._timer: Timer | None = None
        self._wake_at = self._idle_at = inf

    def enter(self, lease: Lease, meters: tuple[Meter, ...]) -> bool:
        """Whether it may go on at once. If not, it is routed or interrupted from here."""
        now, permit = self._timers.now(), Permit(lease, meters)
        give_up_at = min(lease.demand.deadline, now + lease.plan.policy.max_wait)
        lease.is_with_tenant, lease.leave_tenant = True, partial(self._leave, permit)
        self.state.enter(permit, give_up_at, now)
        self.tick(permit)
        if lease.is_with_tenant:
            lease.timer = self._timers.at(give_up_at, self._give_up, lease)
        return permit.has_passed

    def tick(self, entering: Permit | None = None) -> None:
        state, now = self.state, self._timers.now()
        state.dispatch(now)
        if state.granted or state.refused:
            self._hand_out(entering, now)
        if state.budget and state.budget.clearance is ASK:
            self._ask_store()
        if (share := state.declared.share) and share.has_news and self._supervisor.wake_fleet:
            self._supervisor.wake_fleet()
        # After an idle minute its windows are empty, and a new actor would be the same.
        self._idle_at = inf if state.in_flight or state.gate.queue.lanes else now + MINUTE
        if state.gate.wake_at < self._wake_at or self._idle_at < self._wake_at:
            self._wake_by(min(state.gate.wake_at, self._idle_at))

    def _hand_out(self, entering: Permit | None, now: float) -> None:
        state, supervisor = self.state, self._supervisor
        granted, state.granted = state.granted, []
        for permit in granted:
            lease = cast("Lease", permit.attempt)
            lease.is_with_tenant = False
            if permit.must_be_free:
                lease.plan.keep_to(_is_free)
            elif permit is entering and len(granted) == 1:
                entering.has_passed = True
                continue
            self._timers.cancel(lease.timer)
            lease.plan.waited_elsewhere(now - permit.queued_at)
            supervisor.route_later(lease)
        while state.refused:
            ticket, error = state.refused.pop()
            lease = cast("Permit", ticket).attempt
            lease.is_with_tenant, lease.leave_tenant = False, None
            self._timers.cancel(lease.timer)
            supervisor.interrupt(lease, Ending.ABANDONED, error)

    def _leave(self, permit: Permit) -> None:
        self.state.leave(permit, permit.attempt.billed, self._timers.now())
        self.tick()

    def _give_up(self, lease: Lease) -> None:
        budget, now = self.state.budget, self._timers.now()
        is_asking = budget and budget.clearance is ASK and budget.contact is Contact.WELL
        if is_asking and now < lease.demand.deadline:  # reading the store is not queueing
            when = min(now + _READING, lease.demand.deadline)
            lease.timer = self._timers.at(when, self._give_up, lease)
            return
        error = self.state.refusal(lease, now)
        self._supervisor.interrupt(lease, Ending.ABANDONED, error)

    def _wake_by(self, when: float) -> None:
        if when < self._wake_at:
            self._timers.cancel(self._timer)
            self._wake_at, self._timer = when, self._timers.at(when, TenantActor._wake, self)

    def _wake(self) -> None:
        due, self._wake_at = self._wake_at, inf
        if self._idle_at == inf:
            self.tick()
        elif self._idle_at <= due:
            self._end()
        else:
            self._wake_by(self._idle_at)


def _is_free(endpoint: Replica) -> bool:
    return isinstance(price := endpoint.config.price, Price) and is_free(price)
